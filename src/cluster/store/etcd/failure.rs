//! Classifies the failures of requests to etcd, which decides whether a request may be retried.
//!
//! etcd's gRPC status codes are too coarse for this, so the message is matched too, as in etcd's
//! own client.

use tonic::{Code, Status};

use crate::{
    runtime::error::{Error, ErrorKind, Quoted, error},
    runtime::grpc::NotSent,
};

/// The text by which etcd reports a lease that has ended.
pub(super) const LEASE_NOT_FOUND: &str = "requested lease not found";

/// A failed request, classified by whether it may have taken effect.
pub(super) enum EtcdFailure {
    /// etcd refused the request, and any other member would refuse it too.
    Refused(Error),
    /// This member could not serve the request. The request had no effect, so it can be retried.
    NotApplied(Error),
    /// The request may have taken effect, or may still do so.
    OutcomeUnknown(Error),
}

impl EtcdFailure {
    pub(super) fn into_error(self) -> Error {
        let (Self::Refused(error) | Self::NotApplied(error) | Self::OutcomeUnknown(error)) = self;
        error
    }

    fn classify(status: &Status) -> Self {
        // A status that has a source comes from the transport rather than from etcd.
        if let Some(cause) = std::error::Error::source(status) {
            if cause.is::<NotSent>() {
                return Self::NotApplied(error!(Unavailable, "{cause}"));
            }
            let cause = Error::from_chain(ErrorKind::Unavailable, cause);
            return Self::OutcomeUnknown(error!(Unavailable, "the connection broke: {cause}"));
        }
        let message = Quoted(status.message());
        let contains = |text| status.message().contains(text);
        Self::Refused(match status.code() {
            _ if contains("etcdserver: no leader") || contains("raft proposal dropped") => {
                return Self::NotApplied(error!(Unavailable, "it has no leader"));
            }
            _ if contains("too many requests") => {
                return Self::NotApplied(error!(Unavailable, "it is overloaded"));
            }
            _ if contains(LEASE_NOT_FOUND) => error!(NotFound, "the lease has ended"),
            _ if contains("has been compacted") => {
                error!(Conflict, "etcd has compacted the revision being read")
            }
            _ if is_over_quota(status) => error!(
                Unavailable,
                "etcd is over its space quota; compact and defragment it, \
                 then run `etcdctl alarm disarm`"
            ),
            _ if contains("too large")
                || contains("larger than max")
                || contains("too many operations") =>
            {
                error!(
                    TooLarge,
                    "the request exceeds one of etcd's limits: {message}"
                )
            }
            _ if contains("authentication failed") => {
                error!(Denied, "etcd refused the user's name or password")
            }
            _ if contains("user name is empty") => {
                error!(Denied, "etcd requires a user and a password")
            }
            _ if needs_new_token(status) => error!(Denied, "etcd refused a new token: {message}"),
            Code::PermissionDenied => {
                error!(
                    Denied,
                    "etcd denied permission; the user needs `readwrite` on the whole prefix"
                )
            }
            Code::InvalidArgument => error!(Invalid, "etcd refused the request: {message}"),
            code => {
                return Self::OutcomeUnknown(error!(
                    Unavailable,
                    "it answered {message} ({code:?})"
                ));
            }
        })
    }
}

impl From<Status> for EtcdFailure {
    /// Classifies `status`, and keeps it as the source of the error.
    fn from(status: Status) -> Self {
        match Self::classify(&status) {
            Self::Refused(error) => Self::Refused(error.with_source(status)),
            Self::NotApplied(error) => Self::NotApplied(error.with_source(status)),
            Self::OutcomeUnknown(error) => Self::OutcomeUnknown(error.with_source(status)),
        }
    }
}

/// Returns whether etcd refused the request because its database is full.
pub(super) fn is_over_quota(status: &Status) -> bool {
    status.message().contains("database space exceeded")
}

/// Returns whether etcd rejected the request because its auth token was missing or out of date.
/// Such a request had no effect.
pub(super) fn needs_new_token(status: &Status) -> bool {
    let causes = [
        "invalid auth token",
        "user name is empty",
        "revision in header is old",
        "revision of auth store is old",
    ];
    status.code() == Code::Unauthenticated
        || causes.iter().any(|text| status.message().contains(text))
}
