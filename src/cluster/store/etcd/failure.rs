//! What a failed call means. etcd's codes are too coarse to tell, so its own client goes by the text too.

use tonic::{Code, Status};

use crate::{
    cluster::grpc::NotSent,
    runtime::error::{Error, ErrorKind, Quoted, error},
};

pub(super) const LEASE_NOT_FOUND: &str = "requested lease not found";

pub(super) enum EtcdFailure {
    /// etcd's answer, which any other member would give too.
    Refused(Error),
    /// The member's own trouble. The request had no effect.
    NotTaken(Error),
    /// The request may have had its effect, or may yet.
    Unknown(Error),
}

impl EtcdFailure {
    pub(super) fn into_error(self) -> Error {
        let (Self::Refused(error) | Self::NotTaken(error) | Self::Unknown(error)) = self;
        error
    }
}

impl From<Status> for EtcdFailure {
    fn from(status: Status) -> Self {
        if let Some(cause) = std::error::Error::source(&status) {
            if cause.is::<NotSent>() {
                return Self::NotTaken(error!(Unavailable, "{cause}"));
            }
            let cause = Error::from_chain(ErrorKind::Unavailable, cause);
            return Self::Unknown(error!(Unavailable, "the connection broke: {cause}"));
        }
        let message = Quoted(status.message());
        let contains = |text| status.message().contains(text);
        Self::Refused(match status.code() {
            _ if contains("etcdserver: no leader") || contains("raft proposal dropped") => {
                return Self::NotTaken(error!(Unavailable, "it has no leader"));
            }
            _ if contains("too many requests") => {
                return Self::NotTaken(error!(Unavailable, "it is overloaded"));
            }
            _ if contains(LEASE_NOT_FOUND) => error!(NotFound, "the lease has ended"),
            _ if contains("has been compacted") => {
                error!(Conflict, "etcd has compacted the revision being read")
            }
            _ if is_over_quota(&status) => error!(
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
            _ if wants_new_token(&status) => error!(Denied, "etcd refused a new token: {message}"),
            Code::PermissionDenied => {
                error!(
                    Denied,
                    "etcd denied permission; the user needs `readwrite` on the whole prefix"
                )
            }
            Code::InvalidArgument => error!(Invalid, "etcd refused the request: {message}"),
            code => return Self::Unknown(error!(Unavailable, "it answered {message} ({code:?})")),
        })
    }
}

pub(super) fn is_over_quota(status: &Status) -> bool {
    status.message().contains("database space exceeded")
}

/// Whether the request was turned away, with no effect, for want of a current token.
pub(super) fn wants_new_token(status: &Status) -> bool {
    let causes = [
        "invalid auth token",
        "user name is empty",
        "revision in header is old",
        "revision of auth store is old",
    ];
    status.code() == Code::Unauthenticated
        || causes.iter().any(|text| status.message().contains(text))
}
