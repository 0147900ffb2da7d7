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

pub struct Registrar(SendRequest<Full<Bytes>>);

impl Registrar {
    pub async fn connect(address: &str) -> Outcome<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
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
        let service = json!({"Service": service.name, "Port": service.port, "Tags": service.tags});
        let body = json!({"Node": node.name, "Address": node.address, "Service": service, "Checks": checks});
        let request = Request::put("/v1/catalog/register").header("host", "localhost");
        self.0.ready().await?;
        let (head, response_body) = self
            .0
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
