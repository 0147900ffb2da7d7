//! A SPIFFE Workload API on a Unix socket, which pushes whatever a test tells it to.

use std::{convert::Infallible, path::Path};

use futures_util::stream;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tempfile::TempDir;
use tokio::{net::UnixListener, sync::watch, task::JoinSet};
use tonic::{Code, Request, Response, Status, server::Grpc};
use tonic_prost::ProstCodec;

use super::{TestCa, params_with_uris};

/// The identities to send, or the status with which to end each stream.
type Answer = Result<Vec<Svid>, Code>;

#[derive(Clone, prost::Message)]
pub struct Svid {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes, tag = "2")]
    pub chain: Vec<u8>,
    #[prost(bytes, tag = "3")]
    pub key: Vec<u8>,
    #[prost(bytes, tag = "4")]
    pub bundle: Vec<u8>,
}

#[derive(prost::Message)]
struct Update {
    #[prost(message, repeated, tag = "1")]
    svids: Vec<Svid>,
}

pub struct FakeWorkloadApi {
    pub address: String,
    answer: watch::Sender<Answer>,
    _server: JoinSet<()>,
    _directory: TempDir,
}

impl Svid {
    /// Returns the identity `spiffe://corp.example<path>`, which `issuer` signs. `roots` are trusted.
    pub fn new(path: &str, issuer: &TestCa, roots: &[&TestCa]) -> Self {
        let id = format!("spiffe://corp.example{path}");
        let (chain, key) = issuer.sign(&params_with_uris(&[&id]));
        Self {
            id,
            chain: chain[0].to_vec(),
            key: key.secret_der().into(),
            bundle: roots
                .iter()
                .flat_map(|ca| ca.certificate().to_vec())
                .collect(),
        }
    }
}

impl FakeWorkloadApi {
    pub fn start(svids: Vec<Svid>) -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("api.sock");
        let answer = watch::Sender::new(Ok(svids));
        let mut server = JoinSet::new();
        server.spawn(serve(&path, answer.subscribe()));
        Self {
            address: format!("unix://{}", path.display()),
            answer,
            _server: server,
            _directory: directory,
        }
    }

    pub fn push(&self, svids: Vec<Svid>) {
        _ = self.answer.send_replace(Ok(svids));
    }

    pub fn fail_with(&self, code: Code) {
        _ = self.answer.send_replace(Err(code));
    }
}

fn serve(path: &Path, answer: watch::Receiver<Answer>) -> impl Future<Output = ()> + use<> {
    let listener = UnixListener::bind(path).unwrap();
    let fetch = tower::service_fn(move |request: Request<()>| {
        assert_eq!(
            request.metadata().get("workload.spiffe.io").unwrap(),
            "true"
        );
        let mut answer = answer.clone();
        answer.mark_changed();
        let updates = stream::unfold(answer, async |mut answer| {
            answer.changed().await.ok()?;
            let update = answer.borrow_and_update().clone();
            let update = update.map(|svids| Update { svids });
            Some((
                update.map_err(|code| Status::new(code, "as the test says")),
                answer,
            ))
        });
        async { Ok::<_, Status>(Response::new(updates)) }
    });
    let service = service_fn(move |request: http::Request<hyper::body::Incoming>| {
        assert_eq!(request.uri().path(), "/SpiffeWorkloadAPI/FetchX509SVID");
        let fetch = fetch.clone();
        async {
            let mut grpc = Grpc::new(ProstCodec::default());
            Ok::<_, Infallible>(grpc.server_streaming(fetch, request).await)
        }
    });
    async move {
        let mut connections = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            let server = http2::Builder::new(TokioExecutor::new());
            connections.spawn(server.serve_connection(TokioIo::new(socket), service.clone()));
        }
    }
}
