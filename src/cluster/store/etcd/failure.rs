//! What a failed call means. etcd's codes are too coarse to tell, so its own client goes by the text too.

use tonic::{Code, Status};

use crate::{
    cluster::grpc::NotSent,
    runtime::error::{Error, ErrorKind, Quoted, error},
};

pub(super) const NO_LEASE: &str = "requested lease not found";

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
        let (said, has) = (Quoted(status.message()), |words| {
            status.message().contains(words)
        });
        Self::Refused(match status.code() {
            _ if has("etcdserver: no leader") || has("raft proposal dropped") => {
                return Self::NotTaken(error!(Unavailable, "it has no leader"));
            }
            _ if has("too many requests") => {
                return Self::NotTaken(error!(Unavailable, "it is overloaded"));
            }
            _ if has(NO_LEASE) => error!(NotFound, "the lease has ended"),
            _ if has("has been compacted") => {
                error!(Conflict, "etcd has compacted the revision being read")
            }
            _ if is_over_quota(&status) => error!(
                Unavailable,
                "etcd is over its space quota; compact and defragment it, then run `etcdctl alarm disarm`"
            ),
            _ if has("too large") || has("larger than max") || has("too many operations") => {
                error!(TooLarge, "over a limit of etcd's: {said}")
            }
            _ if has("authentication failed") => {
                error!(Denied, "etcd refused the user's name or password")
            }
            _ if has("user name is empty") => error!(Denied, "etcd requires a user and a password"),
            _ if wants_new_token(&status) => error!(Denied, "etcd refused a new token: {said}"),
            Code::PermissionDenied => {
                error!(
                    Denied,
                    "etcd denied permission; the user needs `readwrite` on the whole prefix"
                )
            }
            Code::InvalidArgument => error!(Invalid, "etcd refused the request: {said}"),
            code => return Self::Unknown(error!(Unavailable, "it answered {said} ({code:?})")),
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
        || causes.iter().any(|words| status.message().contains(words))
}
