//! ACL policies, roles and tokens, which control who may use a server's HTTP API, and for what.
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

use super::{Remote, login::login_request, request::ApiRequest};
pub use crate::consul_api::{
    acl::{Link, NodeIdentity, Policy, Record, Role, ServiceIdentity, Token},
    login::{AuthMethod, BindingRule},
};
use crate::{
    consul_api::acl,
    model::name::is_uuid,
    runtime::error::{Result, ensure, error},
};

/// Manages the policies, roles, tokens and auth methods of one partition. Returned by [`Remote::acl`].
#[derive(Clone, Debug)]
pub struct AclHandle(pub(super) Remote);

impl AclHandle {
    /// Creates the cluster's first token, which has every permission. This succeeds only once.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the cluster has been bootstrapped already, with `Invalid` if it has
    /// no ACLs, and with `Unavailable` if no server can be reached. After `TimedOut`, the change
    /// may have been made.
    pub async fn bootstrap(&self) -> Result<Token> {
        self.0
            .backend
            .write(ApiRequest::put("/v1/acl/bootstrap"))
            .await?
            .read()
    }

    /// Returns the token with which this client authenticates.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the server does not know the token, and with `Unavailable` if no
    /// server responds.
    pub async fn own_token(&self) -> Result<Token> {
        self.0
            .backend
            .0
            .client
            .read(&ApiRequest::get("/v1/acl/token/self"))
            .await?
            .read()
    }

    /// Sets the token that applies to requests without a token. It also applies to DNS queries,
    /// unless they have [their own token](Self::set_dns_token). An empty secret unsets the token.
    ///
    /// This affects only the server or agent that receives the request.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if this client's token may not make the change, and with `Unavailable`
    /// if no server can be reached. After `TimedOut`, the change may have been made.
    pub async fn set_default_token(&self, secret: &str) -> Result<()> {
        self.set_node_token("default", secret).await
    }

    /// Sets the token that applies to DNS queries. It grants no access to the HTTP API. An empty
    /// secret unsets the token.
    ///
    /// This affects only the server or agent that receives the request.
    ///
    /// # Errors
    ///
    /// Fails as [`set_default_token`](Self::set_default_token) does.
    pub async fn set_dns_token(&self, secret: &str) -> Result<()> {
        self.set_node_token("dns", secret).await
    }

    /// Lists all records of the type `T`.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if this client's token may not read ACLs, and with `Unavailable` if no
    /// server responds.
    pub async fn list<T: Record>(&self) -> Result<Vec<T>> {
        let (_, plural) = T::PATH_SEGMENTS;
        self.0
            .backend
            .0
            .client
            .read(&self.record_request(Method::GET, plural))
            .await?
            .read()
    }

    /// Reads a record by its ID. A policy or role can also be read by its name.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if there is no such record, with `Denied` if this client's token may
    /// not read ACLs, and with `Unavailable` if no server responds.
    pub async fn read<T: Record>(&self, id_or_name: &str) -> Result<T> {
        let (singular, _) = T::PATH_SEGMENTS;
        let request = self.record_request(Method::GET, singular);
        let request = if is_uuid(id_or_name) {
            request
        } else {
            request.segment("name")
        };
        let response = self
            .0
            .backend
            .0
            .client
            .read(&request.segment(id_or_name))
            .await?;
        let not_found = || {
            error!(
                NotFound,
                "the partition {} has no {} of that ID or name",
                *self.0.partition_name(),
                singular
            )
        };
        let is_unknown_id = response.status == StatusCode::FORBIDDEN
            && response.text().contains(acl::RECORD_NOT_FOUND_TEXT);
        if is_unknown_id {
            Err(not_found())
        } else {
            response.optional()?.ok_or_else(not_found)?.read()
        }
    }

    /// Creates `record`, or replaces the existing record if `record` has an ID. Returns the record
    /// as the server stored it.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` or `TooLarge` if the record is malformed, with `Conflict` if its name
    /// is taken, with `Denied` if its ID is unknown or this client's token may not write ACLs, and
    /// with `Unavailable` if no server can be reached. After `TimedOut`, the change may have been
    /// made.
    pub async fn write<T: Record>(&self, record: &T) -> Result<T> {
        record.check()?;
        let (singular, _) = T::PATH_SEGMENTS;
        let request = self.record_request(Method::PUT, singular);
        let request = if record.id().is_empty() {
            request
        } else {
            request.segment(record.id())
        };
        self.0.backend.write(request.json(record)?).await?.read()
    }

    /// Deletes the record that has the ID of `record`.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the record is built in, with `Denied` if this client's token may not
    /// write ACLs, and with `Unavailable` if no server can be reached. After `TimedOut`, the change
    /// may have been made.
    pub async fn delete<T: Record>(&self, record: &T) -> Result<()> {
        let (singular, _) = T::PATH_SEGMENTS;
        self.0
            .backend
            .write(
                self.record_request(Method::DELETE, singular)
                    .segment(record.id()),
            )
            .await
            .map(drop)
    }

    /// Exchanges `jwt` for a new token, through the auth method `method`. To make a client do this for
    /// its own token, use [`RemoteBuilder::login`](crate::RemoteBuilder::login).
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the JWT is refused or no binding rule grants it anything, and with
    /// `Unavailable` if no server, or the authority that checks the JWT, can be reached.
    pub async fn login(&self, method: &str, jwt: &str) -> Result<Token> {
        let request = login_request(method, jwt, self.0.partition_name())?;
        self.0.backend.write(request).await?.read()
    }

    /// Deletes this client's own token, which must come from a login.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if it does not, with `Invalid` if this client logs in by itself, and with
    /// `Unavailable` if no server can be reached.
    pub async fn logout(&self) -> Result<()> {
        ensure!(
            self.0.backend.0.client.login.is_none(),
            Invalid,
            "this client logs in by itself; to log a token out, authenticate with that token"
        );
        let request = self.record_request(Method::POST, "logout");
        self.0.backend.write(request).await.map(drop)
    }

    /// Lists the auth methods, without their `config`.
    ///
    /// # Errors
    ///
    /// Fails as [`list`](Self::list) does.
    pub async fn auth_methods(&self) -> Result<Vec<AuthMethod>> {
        let request = self.record_request(Method::GET, "auth-methods");
        self.0.backend.0.client.read(&request).await?.read()
    }

    /// Returns the auth method `name`, or `None` if there is none.
    ///
    /// # Errors
    ///
    /// Fails as [`list`](Self::list) does.
    pub async fn auth_method(&self, name: &str) -> Result<Option<AuthMethod>> {
        let request = self
            .record_request(Method::GET, "auth-method")
            .segment(name);
        let response = self.0.backend.0.client.read(&request).await?;
        response
            .optional()?
            .map(|response| response.read())
            .transpose()
    }

    /// Creates `method`, or replaces the auth method of the same name.
    ///
    /// # Errors
    ///
    /// Fails as [`write`](Self::write) does, and with `Conflict` if one of the method's binding rules
    /// uses a claim that the new settings lack.
    pub async fn write_auth_method(&self, method: &AuthMethod) -> Result<()> {
        let mut request = self.record_request(Method::PUT, "auth-method");
        if !method.name.is_empty() && self.auth_method(&method.name).await?.is_some() {
            request = request.segment(&method.name);
        }
        self.0.backend.write(request.json(method)?).await.map(drop)
    }

    /// Deletes the auth method `name`, its binding rules, and the tokens from its logins.
    ///
    /// # Errors
    ///
    /// Fails as [`delete`](Self::delete) does.
    pub async fn delete_auth_method(&self, name: &str) -> Result<()> {
        let request = self
            .record_request(Method::DELETE, "auth-method")
            .segment(name);
        self.0.backend.write(request).await.map(drop)
    }

    /// Sets one of the tokens that the server or agent itself keeps. `kind` is `default` or `dns`.
    async fn set_node_token(&self, kind: &str, secret: &str) -> Result<()> {
        let request = ApiRequest::put("/v1/agent/token")
            .segment(kind)
            .json(&json!({"Token": secret}))?;
        self.0.backend.write(request).await.map(drop)
    }

    fn record_request(&self, method: Method, record_type: &str) -> ApiRequest {
        ApiRequest::new(method, "/v1/acl")
            .segment(record_type)
            .partition(self.0.partition_name())
    }
}
