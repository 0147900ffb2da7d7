//! Sets up the ACLs with which pods log in, the gateway runs, and DNS answers.

use std::time::Duration;

use meshpact::{
    Result,
    acl::{AuthMethod, BindingRule, Policy, Role, Token},
};
use serde_json::json;

use super::{Controller, RESYNC_INTERVAL, read, servers};
use crate::{error::invalid, program::inject::AUDIENCE};

const RETRY_DELAY: Duration = Duration::from_secs(1);

const DNS_RULES: &str = r#"
node_prefix "" { policy = "read" }
namespace_prefix "" { service_prefix "" { policy = "read" } }
"#;
/// What a gateway needs besides [`DNS_RULES`].
const GATEWAY_RULES: &str = r#"
mesh = "write"
peering = "read"
service "mesh-gateway" { policy = "write" }
"#;
/// Keeps a service account in the namespace `default` from running as one of the mesh's own services.
const NOT_RESERVED: &str = r#"not (serviceaccount.namespace == "default" and serviceaccount.name matches "^(consul|mesh-gateway)$")"#;

impl Controller {
    /// Never returns.
    pub(super) async fn sync_logins(&self) {
        let mut failures = 0_u32;
        loop {
            let outcome = async {
                self.write_auth_method().await?;
                self.set_dns_token().await
            };
            let delay = match outcome.await {
                Ok(()) => {
                    failures = 0;
                    RESYNC_INTERVAL
                }
                Err(error) => {
                    failures += 1;
                    if failures.is_power_of_two() {
                        tracing::warn!(%error, "cannot set up logins and DNS; trying again");
                    }
                    RETRY_DELAY
                }
            };
            tokio::time::sleep(delay).await;
        }
    }

    /// Returns the description by which the controller knows its own ACL records.
    fn description(&self, purpose: &str) -> String {
        format!(
            "{purpose} in the Kubernetes cluster {}, kept by its controller",
            self.args.cluster_name
        )
    }

    async fn write_auth_method(&self) -> Result<()> {
        let acl = self.remote.acl();
        let args = &self.args;
        let gateway_role = self
            .write_role("gateway", &[DNS_RULES, GATEWAY_RULES].concat())
            .await?;
        let stored = acl.auth_method(&args.cluster_name).await?;
        let description = self.description("Logins");
        check_own(
            "auth method",
            &args.cluster_name,
            stored.as_ref().map(|it| &it.description),
            &description,
        )?;
        let mut method: AuthMethod = stored.clone().unwrap_or_default();
        method.name.clone_from(&args.cluster_name);
        method.kind = "kubernetes".into();
        method.description = description;
        method.config = json!({
            "Host": self.cluster_url.trim_end_matches('/'),
            "CACert": read(&args.reviewer_dir.join("ca.crt"))?,
            "ServiceAccountJWT": read(&args.reviewer_dir.join("token"))?.trim(),
            "BoundAudiences": [AUDIENCE],
        });
        if stored.as_ref() != Some(&method) {
            acl.write_auth_method(&method).await?;
        }

        let is_gateway = format!(
            r#"serviceaccount.namespace == "{}" and serviceaccount.name == "{}""#,
            args.namespace, args.gateway_account
        );
        let rules = acl.list::<BindingRule>().await?;
        // The gateway's rule comes first, so that no gateway logs in without its role.
        for (purpose, selector, bind_type, bind_name) in [
            (
                "The gateway",
                is_gateway.as_str(),
                "role",
                gateway_role.as_str(),
            ),
            (
                "Services",
                NOT_RESERVED,
                "service",
                "${serviceaccount.namespace}/${serviceaccount.name}",
            ),
        ] {
            let description = self.description(purpose);
            let stored = rules.iter().find(|rule| rule.description == description);
            let mut rule = stored.cloned().unwrap_or_default();
            rule.description = description;
            rule.auth_method.clone_from(&method.name);
            rule.selector = selector.into();
            rule.bind_type = bind_type.into();
            rule.bind_name = bind_name.into();
            if stored != Some(&rule) {
                acl.write(&rule).await?;
            }
        }
        Ok(())
    }

    /// Makes sure that there is a role with `rules`, and returns its name.
    async fn write_role(&self, purpose: &str, rules: &str) -> Result<String> {
        let acl = self.remote.acl();
        let name = format!("{}-{purpose}", self.args.cluster_name);
        let description = self.description(&format!("The permissions of the {purpose}"));
        let mut policy = Policy::default();
        if acl.list::<Policy>().await?.iter().any(|it| it.name == name) {
            policy = acl.read(&name).await?;
            check_own("policy", &name, Some(&policy.description), &description)?;
        }
        if policy.rules != rules {
            policy.name.clone_from(&name);
            policy.description.clone_from(&description);
            policy.rules = rules.into();
            acl.write(&policy).await?;
        }
        let stored = acl
            .list::<Role>()
            .await?
            .into_iter()
            .find(|it| it.name == name);
        check_own(
            "role",
            &name,
            stored.as_ref().map(|it| &it.description),
            &description,
        )?;
        let mut role = stored.unwrap_or_default();
        if role.policies.is_empty() {
            role.name.clone_from(&name);
            role.description = description;
            role.policies = vec![name.as_str().into()];
            acl.write(&role).await?;
        }
        Ok(name)
    }

    /// Gives each server a token for DNS. That is a setting of the single server.
    async fn set_dns_token(&self) -> Result<()> {
        let acl = self.remote.acl();
        let role = self.write_role("dns", DNS_RULES).await?;
        let description = self.description("DNS");
        let token: Token = match acl
            .list::<Token>()
            .await?
            .iter()
            .find(|it| it.description == description)
        {
            Some(listed) => acl.read(&listed.accessor_id).await?,
            None => {
                let mut token = Token::default();
                token.description = description;
                token.roles = vec![role.as_str().into()];
                acl.write(&token).await?
            }
        };
        let secret = token
            .secret()
            .ok_or_else(|| invalid("the controller needs a management token"))?;
        let mut outcome = Ok(());
        for address in self.args.servers.split(',') {
            let set = async {
                servers(&self.args, address)
                    .await?
                    .acl()
                    .set_dns_token(secret)
                    .await
            };
            outcome = outcome.and(set.await);
        }
        outcome
    }
}

/// Fails if a record of this name exists, and somebody else has made it.
fn check_own(
    kind: &str,
    name: &str,
    stored_description: Option<&String>,
    description: &str,
) -> Result<()> {
    if stored_description.is_some_and(|stored| stored != description) {
        return Err(invalid(format_args!(
            "the {kind} {name} was not made by this controller; delete it, or give the cluster another name"
        )));
    }
    Ok(())
}
