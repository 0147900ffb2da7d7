//! Who may use a server's HTTP API, and for what.
//!
//! ```no_run
//! # async fn run(remote: meshpact::Remote) -> meshpact::Result<()> {
//! let mut token = meshpact::acl::Token::default();
//! token.service_identities.push("web".into());
//! let token = remote.acl().write(&token).await?;
//! assert!(token.secret().is_some());
//! # Ok(()) }
//! ```

use http::{Method, StatusCode};
use serde_json::json;

use super::{Remote, call::ApiRequest};
pub use crate::consul_api::acl::{Link, Policy, Record, Role, ServiceIdentity, Token};
use crate::{
    consul_api::acl,
    model::name::is_uuid,
    runtime::error::{Result, error},
};

/// The policies, roles and tokens of one partition. From [`Remote::acl`].
#[derive(Clone, Debug)]
pub struct AclHandle(pub(super) Remote);

impl AclHandle {
    /// Makes the first token, which may do everything. This works once.
    pub async fn bootstrap(&self) -> Result<Token> {
        self.0
            .api
            .write(ApiRequest::put("/v1/acl/bootstrap"))
            .await?
            .read()
    }

    /// The token that this client shows.
    pub async fn own_token(&self) -> Result<Token> {
        self.0
            .api
            .0
            .client
            .read(&ApiRequest::get("/v1/acl/token/self"))
            .await?
            .read()
    }

    /// Sets the token of requests that show none, at the one server or agent that answers. It is used for DNS too,
    /// unless that has [its own](Self::set_dns_token). An empty secret unsets it.
    pub async fn set_default_token(&self, secret: &str) -> Result<()> {
        self.set_node_token("default", secret).await
    }

    /// Sets the token of DNS queries, at the one server or agent that answers. It opens nothing in the HTTP API.
    /// An empty secret unsets it.
    pub async fn set_dns_token(&self, secret: &str) -> Result<()> {
        self.set_node_token("dns", secret).await
    }

    /// All of one kind.
    pub async fn list<T: Record>(&self) -> Result<Vec<T>> {
        self.0
            .api
            .0
            .client
            .read(&self.call(Method::GET, T::NOUN.1))
            .await?
            .read()
    }

    /// One by its ID, or a policy or role by its name.
    pub async fn read<T: Record>(&self, id_or_name: &str) -> Result<T> {
        let call = self.call(Method::GET, T::NOUN.0);
        let call = if is_uuid(id_or_name) {
            call
        } else {
            call.segment("name")
        };
        let reply = self.0.api.0.client.read(&call.segment(id_or_name)).await?;
        let missing = || {
            error!(
                NotFound,
                "the partition {} has no {} of that ID or name",
                *self.0.partition_name(),
                T::NOUN.0
            )
        };
        let is_unknown_id =
            reply.status == StatusCode::FORBIDDEN && reply.text().contains(acl::NO_SUCH);
        if is_unknown_id {
            Err(missing())
        } else {
            reply.optional()?.ok_or_else(missing)?.read()
        }
    }

    /// Creates `record`, or replaces it if it has an ID. Returns it as it is stored.
    pub async fn write<T: Record>(&self, record: &T) -> Result<T> {
        record.check()?;
        let call = self.call(Method::PUT, T::NOUN.0);
        let call = if record.id().is_empty() {
            call
        } else {
            call.segment(record.id())
        };
        self.0.api.write(call.json(record)?).await?.read()
    }

    /// Deletes one that has been read.
    pub async fn delete<T: Record>(&self, record: &T) -> Result<()> {
        self.0
            .api
            .write(self.call(Method::DELETE, T::NOUN.0).segment(record.id()))
            .await
            .map(drop)
    }

    async fn set_node_token(&self, kind: &str, secret: &str) -> Result<()> {
        let call = ApiRequest::put("/v1/agent/token")
            .segment(kind)
            .json(&json!({"Token": secret}))?;
        self.0.api.write(call).await.map(drop)
    }

    fn call(&self, method: Method, noun: &str) -> ApiRequest {
        ApiRequest::new(method, "/v1/acl")
            .segment(noun)
            .partition(self.0.partition_name())
    }
}
