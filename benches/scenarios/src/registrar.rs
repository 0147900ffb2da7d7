//! Registers instances through the catalog API, each on the node that it names. `Remote` is not
//! used, because it would register them all on the server's own node.

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use meshpact::model::Instance;
use serde_json::json;
use tokio::net::TcpStream;

use crate::Outcome;

pub struct Registrar {
    sender: SendRequest<Full<Bytes>>,
    /// The ACL token, which is empty for a server without ACLs.
    token: String,
    /// Whether the instances are registered as members of the mesh.
    is_native: bool,
}

impl Registrar {
    pub async fn connect(address: &str) -> Outcome<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self {
            sender,
            token: String::new(),
            is_native: false,
        })
    }

    /// Connects a registrar that sends `token`, and whose instances proxies count as endpoints.
    pub async fn connect_to_mesh(address: &str, token: &str) -> Outcome<Self> {
        Ok(Self {
            token: token.to_owned(),
            is_native: true,
            ..Self::connect(address).await?
        })
    }

    pub async fn put(
        &mut self,
        Instance {
            node,
            service,
            checks,
            ..
        }: Instance,
    ) -> Outcome<()> {
        let mut service =
            json!({"Service": service.name, "Port": service.port, "Tags": service.tags});
        if self.is_native {
            service["Connect"] = json!({"Native": true});
        }
        let body = json!({"Node": node.name, "Address": node.address, "Service": service, "Checks": checks});
        let request = Request::put("/v1/catalog/register")
            .header("host", "localhost")
            .header("x-consul-token", &self.token);
        self.sender.ready().await?;
        let (head, response_body) = self
            .sender
            .send_request(request.body(body.to_string().into())?)
            .await?
            .into_parts();
        let response_body = response_body.collect().await?.to_bytes();
        if head.status.is_success() {
            Ok(())
        } else {
            Err(format!("registering: {response_body:?}").into())
        }
    }
}
