//! Clients that call `api`, either through the library or with curl and grpcurl through a sidecar.

use std::{any::Any, convert::Infallible, env};

use bytes::Bytes;
use futures_util::stream;
use http::Request;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use meshpact::Workload;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

use super::{
    application::{GREETING, TRAILER},
    fixture::api,
};
use crate::{
    process::{command, run},
    support::{get, with_timeout},
};

pub enum Client {
    Embedded(Workload),
    Proxied { port: u16, _sidecar: Box<dyn Any> },
}

/// How a request ended. Any other result fails the test.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    Served,
    /// Rejected with HTTP 403 or gRPC `PermissionDenied`.
    Denied,
    /// Closed without a response, which is the only way that a `tcp` service can deny a caller.
    Closed,
}

impl Client {
    /// Sends one HTTP request on a new connection, which the mesh treats as opaque TCP.
    pub async fn tcp(&self) -> Outcome {
        let Self::Embedded(workload) = self else {
            return self.http("/").await;
        };
        let mut stream = with_timeout(workload.connect(api())).await.unwrap();
        let mut response = String::new();
        _ = stream
            .write_all(b"GET / HTTP/1.1\r\nhost: api\r\nconnection: close\r\n\r\n")
            .await;
        _ = with_timeout(stream.read_to_string(&mut response)).await;
        match response.split_once("\r\n\r\n") {
            Some((head, body)) => outcome(&head[9..12], body),
            None if response.is_empty() => Outcome::Closed,
            None => panic!("incomplete response: {response:?}"),
        }
    }

    pub async fn http(&self, path: &str) -> Outcome {
        match self {
            Self::Embedded(workload) => {
                let (status, body) = get(workload, api(), path).await;
                outcome(&status.to_string(), &body)
            }
            Self::Proxied { port, .. } => curl(*port, path).await,
        }
    }

    /// Sends `notes` to a method of `interop.Echo`. `Outcome::Served` means that every note was
    /// echoed and the trailers arrived.
    pub async fn grpc(&self, method: &str, notes: &[&str]) -> Outcome {
        match self {
            Self::Embedded(workload) => with_timeout(embedded_grpc(workload, method, notes)).await,
            Self::Proxied { port, .. } => grpcurl(*port, method, notes).await,
        }
    }
}

fn outcome(status: &str, body: &str) -> Outcome {
    match (status, body) {
        ("200", GREETING) => Outcome::Served,
        ("403", _) => Outcome::Denied,
        _ => panic!("{status}: {body}"),
    }
}

async fn curl(port: u16, path: &str) -> Outcome {
    let mut curl = command("curl");
    curl.args("--disable --silent --show-error --verbose --path-as-is".split(' '));
    curl.args(["--write-out", "%{http_code}"]);
    curl.arg(format!("http://127.0.0.1:{port}{path}"));
    match run(curl).await {
        Ok(output) => {
            let (body, status) = output.split_at(output.len() - 3);
            outcome(status, body)
        }
        // These are curl's error codes for an empty reply, and for a reset while sending or
        // receiving.
        Err(output)
            if ["(52)", "(55)", "(56)"]
                .iter()
                .any(|code| output.contains(code)) =>
        {
            Outcome::Closed
        }
        // A reset that arrives before curl has checked its new connection has the same code as a
        // refused connection. Only the verbose output tells them apart.
        Err(output) if output.contains("(7)") && output.contains("reset by peer") => {
            Outcome::Closed
        }
        Err(output) => panic!("{output}"),
    }
}

async fn grpcurl(port: u16, method: &str, notes: &[&str]) -> Outcome {
    let program =
        env::var_os("MESHPACT_GRPCURL").expect("MESHPACT_GRPCURL is not set; run scripts/interop");
    let fields: Vec<_> = notes
        .iter()
        .map(|note| format!(r#""text": "{note}""#))
        .collect();
    let mut grpcurl = command(program);
    grpcurl.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data"));
    grpcurl
        .args("-v -plaintext -proto echo.proto -d".split(' '))
        .arg(format!("{{{}}}", fields.join("} {")));
    grpcurl.args([
        format!("127.0.0.1:{port}"),
        format!("interop.Echo/{method}"),
    ]);
    match run(grpcurl).await {
        Ok(output) => {
            let (response, trailers) = output.split_once("Response trailers received:").unwrap();
            let echoed = response
                .lines()
                .map(str::trim)
                .filter(|line| line.starts_with(r#""text""#));
            assert_eq!(echoed.collect::<Vec<_>>(), fields, "{output}");
            let (name, value) = TRAILER;
            assert!(trailers.contains(&format!("{name}: {value}")), "{output}");
            Outcome::Served
        }
        Err(output) if output.contains("Code: PermissionDenied") => Outcome::Denied,
        Err(output) => panic!("{output}"),
    }
}

/// Makes a gRPC call through the library. Each note is sent only after the previous one has been
/// echoed, so a proxy that buffers the whole body would stall the call.
async fn embedded_grpc(workload: &Workload, method: &str, notes: &[&str]) -> Outcome {
    let (sender, mut queue) = mpsc::unbounded_channel::<Result<Frame<Bytes>, Infallible>>();
    let send = |note: &str| _ = sender.send(Ok(Frame::data(grpc_frame(note).into())));
    let request = Request::post(format!("/interop.Echo/{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(StreamBody::new(stream::poll_fn(move |context| {
            queue.poll_recv(context)
        })));
    send(notes[0]);
    let (head, mut body) = workload
        .http_client()
        .request(api(), request.unwrap())
        .await
        .unwrap()
        .into_parts();
    assert_eq!(head.status, 200);
    if let Some(status) = head.headers.get("grpc-status") {
        assert_eq!(status, "7", "{head:?}");
        return Outcome::Denied;
    }
    for (index, note) in notes.iter().enumerate() {
        let sent = grpc_frame(note);
        let mut echoed = Vec::new();
        while echoed.len() < sent.len() {
            echoed.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
        }
        assert_eq!(echoed, sent);
        if let Some(next) = notes.get(index + 1) {
            send(next);
        }
    }
    drop(sender);
    let rest = body.collect().await.unwrap();
    let trailers = rest.trailers().expect("no trailers");
    let (name, value) = TRAILER;
    assert_eq!([&trailers["grpc-status"], &trailers[name]], ["0", value]);
    Outcome::Served
}

/// Encodes a short `Note` as a length-prefixed gRPC message.
fn grpc_frame(note: &str) -> Vec<u8> {
    let length = u8::try_from(note.len()).unwrap();
    [&[0, 0, 0, 0, length + 2, 0x0a, length], note.as_bytes()].concat()
}
