//! Tests of a `Remote` that logs in from a JWT file, and renews its token by itself.

use std::{fs, net::SocketAddr, time::SystemTime};

use meshpact::{ErrorKind, Remote, Workload, acl::Token, parts::MemoryStore};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::add_method;
use crate::{
    harness::*,
    support::{issuer::*, *},
};

/// A server, and a file with a JWT that logs in as the service `db`, which `web` may call.
struct Fixture {
    api: Api,
    key: SigningKey,
    jwt_file: NamedTempFile,
    web: Workload,
}

impl Fixture {
    async fn start(token_ttl: &str) -> Self {
        let api = Api::start_with_acls(cluster_builder("east")).await;
        let key = SigningKey::generate();
        add_method(&api, key.method_config(), token_ttl).await;
        api.cluster.intentions().allow("web", "db").await.unwrap();
        let jwt_file = NamedTempFile::new().unwrap();
        fs::write(&jwt_file, key.sign(&claims_for("db"))).unwrap();
        let web = workload(&api.cluster, "web").await;
        Self {
            api,
            key,
            jwt_file,
            web,
        }
    }

    /// Runs `db` on the server or agent at `address`, and waits until `web` reaches it.
    async fn serve_db(&self, address: SocketAddr) -> (Remote, Workload) {
        let remote = Remote::builder()
            .address(address)
            .login("sso", self.jwt_file.path());
        let remote = remote.connect().await.unwrap();
        let db = workload(&remote, "db").await;
        serve_echo(db.listen("127.0.0.1:0").await.unwrap());
        eventually(async || can_call(&self.web, "db").await).await;
        (remote, db)
    }

    fn expire_jwt(&self) {
        let mut claims = claims_for("db");
        claims["exp"] = unix_time(-600).into();
        fs::write(&self.jwt_file, self.key.sign(&claims)).unwrap();
    }

    async fn wait_until_tokens_expire(&self) {
        let admin = self
            .api
            .remote_with_token(&self.api.admin_token, "default")
            .await;
        eventually(async || {
            let tokens = admin.acl().list::<Token>().await.unwrap();
            let mut expiries = tokens.iter().filter_map(Token::expires_at);
            expiries.all(|expiry| expiry < SystemTime::now())
        })
        .await;
    }

    /// Calls `db` without a pause until two tokens in a row have expired.
    async fn assert_calls_outlast_two_tokens(&self, remote: &Remote, db: &Workload) {
        let mut open = self.web.connect("db").await.unwrap();
        for _ in 0..2 {
            let expiry = remote
                .acl()
                .own_token()
                .await
                .unwrap()
                .expires_at()
                .unwrap();
            eventually(async || {
                assert!(
                    can_call(&self.web, "db").await
                        && echoes(&mut open).await
                        && *db.readiness().get()
                );
                SystemTime::now() > expiry
            })
            .await;
        }
        self.api
            .cluster
            .intentions()
            .deny("web", "db")
            .await
            .unwrap();
        eventually(async || !echoes(&mut open).await).await;
    }
}

#[tokio::test]
async fn a_workload_renews_its_token_with_no_failed_call() {
    let fixture = Fixture::start("8s").await;
    let (remote, db) = fixture.serve_db(fixture.api.address()).await;
    fixture.assert_calls_outlast_two_tokens(&remote, &db).await;
}

#[tokio::test]
async fn a_workload_behind_an_agent_stays_listed_when_its_first_token_expires() {
    let fixture = Fixture::start("8s").await;
    let api = &fixture.api;
    let servers = api.remote_builder().token(&api.admin_token);
    let agent = api.start_agent(servers, &MemoryStore::new(), "n1").await;
    let (remote, db) = fixture.serve_db(agent.address()).await;
    fixture.assert_calls_outlast_two_tokens(&remote, &db).await;

    // The servers check the service's token again only when the service changes.
    let id = json_string(&api.get_json("catalog/service/db").await[0]["ServiceID"]);
    let maintenance = format!("agent/service/maintenance/{id}?enable=true");
    agent
        .request_with_token(&api.admin_token, "PUT", &maintenance, Value::Null)
        .await;
    eventually(async || {
        api.get("health/service/db")
            .await
            .text
            .contains("maintenance")
    })
    .await;
}

#[tokio::test]
async fn a_workload_whose_token_is_deleted_logs_in_again() {
    let fixture = Fixture::start("1h").await;
    let (remote, db) = fixture.serve_db(fixture.api.address()).await;
    let first = remote.acl().own_token().await.unwrap().accessor_id;
    fixture
        .api
        .request("DELETE", &format!("acl/token/{first}"), Value::Null)
        .await;

    let tokens = async || {
        fixture
            .api
            .list_field("acl/tokens?authmethod=sso", "/AccessorID")
            .await
    };
    eventually(async || tokens().await[0].is_string()).await;
    assert_ne!(tokens().await[0], first);
    eventually(async || *db.readiness().get() && can_call(&fixture.web, "db").await).await;
}

#[tokio::test]
async fn a_workload_that_may_no_longer_log_in_admits_nobody_until_it_has_a_new_jwt() {
    let fixture = Fixture::start("4s").await;
    let (_remote, db) = fixture.serve_db(fixture.api.address()).await;
    let mut open = fixture.web.connect("db").await.unwrap();
    fixture.expire_jwt();
    wait_for_value(Ok(db.readiness()), |is_ready| !is_ready).await;
    eventually(async || !echoes(&mut open).await).await;

    fs::write(&fixture.jwt_file, fixture.key.sign(&claims_for("db"))).unwrap();
    eventually(async || *db.readiness().get() && can_call(&fixture.web, "db").await).await;
}

#[tokio::test]
async fn a_token_that_expires_during_an_outage_is_replaced_before_it_is_used() {
    let fixture = Fixture::start("4s").await;
    let link = Link::start(fixture.api.address()).await;
    let (remote, db) = fixture.serve_db(link.address()).await;
    remote.acl().own_token().await.unwrap();
    link.cut();
    fixture.wait_until_tokens_expire().await;
    let mut open = fixture.web.connect("db").await.unwrap();
    assert!(echoes(&mut open).await);

    fixture
        .api
        .cluster
        .intentions()
        .deny("web", "db")
        .await
        .unwrap();
    link.forward_to(fixture.api.address());
    eventually(async || {
        assert!(*db.readiness().get());
        !echoes(&mut open).await
    })
    .await;
}

#[tokio::test]
async fn a_client_that_cannot_log_in_does_not_connect() {
    let fixture = Fixture::start("1h").await;
    let connect = async |method: &str, file: &std::path::Path| {
        fixture
            .api
            .remote_builder()
            .login(method, file)
            .connect()
            .await
    };
    let file = fixture.jwt_file.path();
    let logout = connect("sso", file).await.unwrap().acl().logout().await;
    assert_error(logout, ErrorKind::Invalid, "logs in by itself");
    assert_error(
        connect("other", file).await,
        ErrorKind::Denied,
        "no auth method",
    );
    assert_error(
        connect("", file).await,
        ErrorKind::Invalid,
        "both an auth method and a JWT file",
    );
    assert!(
        connect("sso", "/missing.jwt".as_ref())
            .await
            .unwrap_err()
            .to_string()
            .contains("/missing.jwt")
    );
    fixture.expire_jwt();
    assert_error(connect("sso", file).await, ErrorKind::Denied, "has expired");
}

/// Consul answers every bad JWT with a 500, which looks no different from this.
#[tokio::test]
async fn a_server_that_answers_but_cannot_check_the_jwt_is_no_outage() {
    let fixture = Fixture::start("4s").await;
    let link = Link::start(fixture.api.address()).await;
    let (_remote, db) = fixture.serve_db(link.address()).await;
    link.cut();
    let (_reserved, nowhere) = closed_port();
    let mut config = fixture.key.method_config();
    config["JWTValidationPubKeys"].take();
    config["JWKSURL"] = format!("https://{nowhere}").into();
    fixture
        .api
        .put(
            "acl/auth-method/sso",
            json!({"Type": "jwt", "Config": config}),
        )
        .await;
    fixture.wait_until_tokens_expire().await;
    assert!(*db.readiness().get());

    link.forward_to(fixture.api.address());
    wait_for_value(Ok(db.readiness()), |is_ready| !is_ready).await;
}
