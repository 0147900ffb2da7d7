//! Gives axum and tonic the caller and its address in the forms that they expect.

use http::Extensions;

use super::caller::Caller;

/// Adds the address of `caller` to a request's `extensions`, for axum's `ConnectInfo` and tonic's
/// `Request::remote_addr`.
#[cfg_attr(
    not(any(feature = "axum", feature = "tonic")),
    expect(unused_variables, reason = "only those features use the arguments")
)]
pub(super) fn insert_addresses(caller: &Caller, extensions: &mut Extensions) {
    #[cfg(feature = "axum")]
    if let Some(address) = caller.remote_addr() {
        extensions.insert(axum::extract::ConnectInfo(address));
    }
    #[cfg(feature = "tonic")]
    extensions.insert(tonic::transport::server::TcpConnectInfo {
        local_addr: caller.local_addr(),
        remote_addr: caller.remote_addr(),
    });
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Caller {
    type Rejection = (http::StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        parts.extensions.get().cloned().ok_or((
            http::StatusCode::FORBIDDEN,
            "the request did not come through the mesh",
        ))
    }
}

/// Lets tonic's own server accept an `InboundStream` in `serve_with_incoming`. Give that server an
/// [`AuthorizeLayer`](crate::AuthorizeLayer), so that each request is checked against the
/// intentions.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for super::stream::InboundStream {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller().clone()
    }
}
