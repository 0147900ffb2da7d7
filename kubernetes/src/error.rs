//! Converts the errors of the Kubernetes API to meshpact's.

use std::fmt::Display;

use meshpact::{Error, ErrorKind};

pub(crate) fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

/// Describes a failed request to the API server. `action` completes the phrase "cannot …".
pub(crate) fn from_kube(action: impl Display, error: &kube::Error) -> Error {
    let kube::Error::Api(status) = error else {
        // The innermost cause is the one that names a refused connection or a bad certificate.
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
        let cause = causes.last().unwrap_or(error);
        return Error::new(
            ErrorKind::Unavailable,
            format_args!("cannot {action} at the API server: {cause}"),
        );
    };
    let kind = match status.code {
        400 | 422 => ErrorKind::Invalid,
        401 | 403 => ErrorKind::Denied,
        404 => ErrorKind::NotFound,
        409 => ErrorKind::Conflict,
        _ => ErrorKind::Unavailable,
    };
    Error::new(
        kind,
        format_args!(
            "cannot {action}: {} ({})",
            status.message.trim(),
            status.code
        ),
    )
}
