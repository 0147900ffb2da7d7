//! Stores a deploy pipeline's configuration in the KV store, under ACLs that Consul's CLI sets up.

use meshpact::ErrorKind;

use crate::{
    host::{Host, output_field},
    support::{assert_error, eventually},
};

const RELEASE: &str =
    "image: registry.example/web:1.4.2\nreplicas: 3\nenv:\n  GREETING: \"grüß dich\"\n";

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_pipeline_writes_under_its_prefix_and_a_reader_sees_each_revision() {
    for host in Host::both_with_acls().await {
        let error = host.try_consul("acl bootstrap").await.unwrap_err();
        assert!(
            error.contains("403") && error.contains("ACL bootstrap no longer allowed"),
            "{error}"
        );
        create_policy(
            &host,
            "read-deploy",
            r#"key_prefix "deploy/" { policy = "read" }"#,
        )
        .await;
        create_policy(
            &host,
            "write-web",
            r#"{"key_prefix": {"deploy/web/": {"policy": "write"}}}"#,
        )
        .await;
        host.consul(
            "acl role create -name pipeline -policy-name read-deploy -policy-name write-web",
        )
        .await;
        let reader = create_token(&host, "-policy-name read-deploy").await;
        let writer = create_token(&host, "-role-name pipeline").await;
        let kv = async |token: &Token, verb: &str, args: &str| {
            host.try_consul(&format!("kv {verb} -token {} {args}", token.secret))
                .await
        };
        let remote = host
            .remote_builder()
            .token_file(host.write_file("token", &reader.secret))
            .connect()
            .await
            .unwrap();
        assert!(
            remote
                .kv()
                .get("deploy/web/release.yaml")
                .await
                .unwrap()
                .is_none()
        );

        let mut revisions = Vec::new();
        for release in [RELEASE, RELEASE, &RELEASE.replace("1.4.2", "1.4.3")] {
            host.write_file("release.yaml", release);
            kv(&writer, "put", "deploy/web/release.yaml @release.yaml")
                .await
                .unwrap();
            let details = kv(&reader, "get", "-detailed deploy/web/release.yaml")
                .await
                .unwrap();
            let entry = remote
                .kv()
                .get("deploy/web/release.yaml")
                .await
                .unwrap()
                .unwrap();
            assert_eq!(entry.value(), release.as_bytes());
            assert_eq!(
                entry.revision().to_string(),
                output_field(&details, "ModifyIndex")
            );
            revisions.push(entry.revision());
        }
        assert!(
            revisions[0] == revisions[1] && revisions[1] < revisions[2],
            "{revisions:?}"
        );
        let cas_args =
            |revision| format!("-cas -modify-index {revision} deploy/web/release.yaml rollback");
        assert!(
            kv(&writer, "put", &cas_args(revisions[0]))
                .await
                .unwrap_err()
                .contains("CAS failed")
        );
        kv(&writer, "put", &cas_args(revisions[2])).await.unwrap();

        host.consul("kv put deploy/db/release.yaml db").await;
        host.consul("kv put secrets/key hidden").await;
        assert_denied(kv(&writer, "put", "deploy/db/release.yaml @release.yaml").await);
        assert_denied(kv(&writer, "put", "deploy/website @release.yaml").await);
        assert_denied(kv(&writer, "delete", "-recurse deploy/").await);
        assert_denied(kv(&reader, "put", "deploy/web/release.yaml @release.yaml").await);
        assert!(
            kv(&reader, "get", "secrets/key")
                .await
                .unwrap_err()
                .contains("403")
        );
        assert_error(
            remote.kv().get("secrets/key").await,
            ErrorKind::Denied,
            "Permission denied",
        );
        let visible = kv(&reader, "get", "-recurse").await.unwrap();
        assert_eq!(
            visible,
            "deploy/db/release.yaml:db\ndeploy/web/release.yaml:rollback"
        );

        // Changes to policies, roles and tokens apply to the next request.
        host.write_file("rules", r#"key_prefix "deploy/db/" { policy = "write" }"#);
        let policy = host.consul("acl policy read -name write-web").await;
        host.consul(&format!(
            "acl policy update -id {} -rules @rules",
            output_field(&policy, "ID")
        ))
        .await;
        kv(&writer, "put", "deploy/db/release.yaml moved")
            .await
            .unwrap();
        assert_denied(kv(&writer, "put", "deploy/web/release.yaml moved").await);
        host.consul("acl role delete -name pipeline").await;
        assert!(
            kv(&writer, "get", "deploy/db/release.yaml")
                .await
                .unwrap_err()
                .contains("403")
        );
        host.consul(&format!(
            "acl token update -id {} -policy-name read-deploy",
            writer.accessor
        ))
        .await;
        assert_eq!(
            kv(&writer, "get", "deploy/db/release.yaml").await.unwrap(),
            "moved"
        );

        let listed = host.consul("acl token list").await;
        assert!(
            listed.contains(&reader.accessor) && !listed.contains(&reader.secret),
            "{listed}"
        );
        host.consul(&format!("acl token delete -id {}", reader.accessor))
            .await;
        assert_error(
            remote.kv().get("deploy/web/release.yaml").await,
            ErrorKind::Denied,
            "ACL not found",
        );
    }
}

#[tokio::test]
#[ignore = "needs Consul and dig; run scripts/interop"]
async fn a_service_identity_can_register_and_dns_uses_the_default_token() {
    for host in Host::both_with_acls().await {
        let web = create_token(&host, "-service-identity web").await;
        let self_info = host
            .consul(&format!("acl token read -self -token {}", web.secret))
            .await;
        assert_eq!(output_field(&self_info, "AccessorID"), web.accessor);
        let register = async |name| {
            let args = format!(
                "-token {} -name {name} -address 192.0.2.1 -port 80",
                web.secret
            );
            host.try_consul(&format!("services register {args}")).await
        };
        register("web").await.unwrap();
        assert_denied(register("db").await);
        eventually(async || host.consul("catalog services").await == "consul\nweb").await;
        assert!(
            host.dig("web.service.consul")
                .await
                .contains("status: NXDOMAIN")
        );

        let rules = r#"
            service "web" { policy = "read" }
            node_prefix "" { policy = "read" }"#;
        create_policy(&host, "dns", rules).await;
        let dns = create_token(&host, "-policy-name dns").await;
        assert_denied(
            host.try_consul(&format!(
                "acl set-agent-token -token {0} default {0}",
                dns.secret
            ))
            .await,
        );
        host.consul(&format!("acl set-agent-token default {}", dns.secret))
            .await;
        assert_eq!(host.dig("+short web.service.consul").await, "192.0.2.1");
        assert!(
            host.dig("consul.service.consul")
                .await
                .contains("status: NXDOMAIN")
        );
    }
}

struct Token {
    accessor: String,
    secret: String,
}

async fn create_policy(host: &Host, name: &str, rules: &str) {
    host.write_file("rules", rules);
    let created = host
        .consul(&format!("acl policy create -name {name} -rules @rules"))
        .await;
    assert!(created.ends_with(rules), "{created}");
}

async fn create_token(host: &Host, grants: &str) -> Token {
    let created = host.consul(&format!("acl token create {grants}")).await;
    Token {
        accessor: output_field(&created, "AccessorID").into(),
        secret: output_field(&created, "SecretID").into(),
    }
}

#[track_caller]
fn assert_denied(result: Result<String, String>) {
    let error = result.unwrap_err();
    assert!(
        error.contains("403") && error.contains("Permission denied"),
        "{error}"
    );
}
