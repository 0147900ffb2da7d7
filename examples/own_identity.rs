//! Takes the catalog and the policy from a server, but the certificates from the application's own
//! certificate authority. Start `meshpact server --dev` first, or set `CONSUL_HTTP_ADDR`.

use axum::{Extension, Router, routing::get};
use meshpact::{
    Caller, Remote, Result, Watch,
    parts::{Authority, BoxFuture, CertificateRequest, Identity, IssuedCertificate, TrustBundle},
};

/// The company's certificate authority. A real one would send each CSR to Vault or an HSM. Every
/// service that these workloads talk to must trust the same roots.
struct CompanyCa {
    signer: Authority,
}

impl Identity for CompanyCa {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        self.signer.roots()
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        println!("issuing {}", request.id);
        self.signer.issue(request)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let remote = Remote::from_env().await?;
    let signer = Authority::builder(remote.datacenter().as_str())
        .trust_domain("corp.example")
        .build()?;
    let mesh = remote.to_builder().identity(CompanyCa { signer }).build()?;

    // The intention and the listener's registration go to the server.
    mesh.intentions().allow("web", "api").await?;
    let hello = async |Extension(caller): Extension<Caller>| format!("hello, {caller}");
    let api = mesh.workload("api").await?;
    let listener = api.listen("127.0.0.1:0").await?;
    tokio::spawn(listener.serve_http(Router::new().route("/", get(hello))));

    let web = mesh.workload("web").await?;
    let response = web.http_client().get("api", "/").await?;
    let body = response.into_body().bytes(1024).await?;
    println!("api says: {}", String::from_utf8_lossy(&body));

    api.shutdown(std::time::Duration::from_secs(5)).await;
    Ok(())
}
