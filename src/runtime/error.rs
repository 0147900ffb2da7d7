//! The crate's error type, and the macros and helpers that build errors.

use std::{fmt, io, sync::Arc};

use super::{BoxError, cause::Cause};

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error, with its [kind](ErrorKind) and, for invalid input, the field at fault.
///
/// The message is complete by itself and never contains a secret. If the error comes from another
/// library, such as rustls or hyper, that library's error is its
/// [`source`](std::error::Error::source).
#[derive(Clone, PartialEq)]
pub struct Error(Arc<ErrorInner>);

#[derive(Clone)]
struct ErrorInner {
    kind: ErrorKind,
    /// The start of the message: what was being done, with `": "` after each step.
    context: String,
    /// The path of the field at fault, or empty.
    field: String,
    /// The end of the message: what went wrong.
    cause: String,
    /// The builder method that would resolve the error. See [`Error::setting`].
    setting: Option<&'static str>,
    is_shutdown: bool,
    /// The step at which a call through the mesh failed. See [`Error::response_cause`].
    response_cause: Option<Cause>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// Two errors are equal if they have the same kind and the same message.
impl PartialEq for ErrorInner {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.context == other.context
            && self.field == other.field
            && self.cause == other.cause
    }
}

/// The class of an [`Error`]: who is at fault, and whether trying again can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is malformed or breaks a rule.
    Invalid,
    /// The input exceeds a limit.
    TooLarge,
    /// The requested object does not exist.
    NotFound,
    /// The request conflicts with the current state.
    Conflict,
    /// An intention denies the request, or a secret or token was not accepted.
    Denied,
    /// A certificate does not chain to a trusted root, or is for a different identity.
    Untrusted,
    /// The request is well-formed, but this implementation does not support it.
    Unsupported,
    /// Something could not be reached in time. Trying again may help.
    Unavailable,
    /// A request was sent, but its response did not arrive in time. The request may have taken
    /// effect.
    TimedOut,
    /// Stored data or a local resource is broken.
    Internal,
}

impl Error {
    /// Creates an error of `kind`. This is for implementations of the traits in
    /// [`parts`](crate::parts).
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self(Arc::new(ErrorInner {
            kind,
            context: String::new(),
            field: String::new(),
            cause: cause.to_string(),
            setting: None,
            is_shutdown: false,
            response_cause: None,
            source: None,
        }))
    }

    /// Returns the class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns whether something was unreachable or too slow, so that the same request may succeed
    /// later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut)
    }

    /// Returns the path of the field at fault, such as `Sources[0].Action`.
    pub fn field(&self) -> Option<&str> {
        Some(self.0.field.as_str()).filter(|field| !field.is_empty())
    }

    /// Returns the name of the builder method, such as `node_address`, that the caller can set to
    /// resolve the error. A program can use the name to point to its own flag or configuration key.
    pub fn setting(&self) -> Option<&'static str> {
        self.0.setting
    }

    /// Names the [`setting`](Self::setting) that would resolve the error.
    pub(crate) fn resolved_by(mut self, setting: &'static str) -> Self {
        Arc::make_mut(&mut self.0).setting = Some(setting);
        self
    }

    /// Returns the error for an operation that was attempted after its cluster shut down.
    pub(crate) fn shutdown() -> Self {
        let mut error = Self::new(ErrorKind::Unavailable, "the cluster has shut down");
        Arc::make_mut(&mut error.0).is_shutdown = true;
        error
    }

    /// Returns whether this error was created by [`shutdown`](Self::shutdown).
    pub(crate) fn is_shutdown(&self) -> bool {
        self.0.is_shutdown
    }

    /// Records the step at which a call failed, unless code that was closer to the failure has done
    /// so already.
    pub(crate) fn caused_by(mut self, cause: Cause) -> Self {
        Arc::make_mut(&mut self.0)
            .response_cause
            .get_or_insert(cause);
        self
    }

    /// Returns the cause that a proxy names if it responds to a request with this error.
    pub(crate) fn response_cause(&self) -> Cause {
        match self.kind() {
            ErrorKind::Invalid => Cause::MalformedRequest,
            ErrorKind::TooLarge => Cause::RequestHeadersTooLarge,
            ErrorKind::TimedOut => Cause::Timeout,
            ErrorKind::Internal => Cause::Internal,
            ErrorKind::Untrusted => Cause::UntrustedServer,
            _ => self.0.response_cause.unwrap_or(Cause::Unavailable),
        }
    }

    /// Records `source` as the underlying error, unless this error already has a source.
    pub(crate) fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        Arc::make_mut(&mut self.0)
            .source
            .get_or_insert_with(|| source.into().into());
        self
    }

    /// Like [`from_chain`](Self::from_chain), but also keeps the given error as the source.
    pub(crate) fn from_source(kind: ErrorKind, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        Self::from_chain(kind, &*source).with_source(source)
    }

    /// Returns the first error of the type `E` among the sources of this error.
    pub(crate) fn find_source<E: std::error::Error + 'static>(&self) -> Option<&E> {
        let mut sources =
            std::iter::successors(Some(self as &dyn std::error::Error), |&it| it.source());
        sources.find_map(|source| source.downcast_ref())
    }

    /// Prepends `parent`, which is a field name or an index in brackets, to the path of the field
    /// at fault.
    pub(crate) fn at(mut self, parent: impl fmt::Display) -> Self {
        let field = &mut Arc::make_mut(&mut self.0).field;
        let dot = if field.is_empty() || field.starts_with('[') {
            ""
        } else {
            "."
        };
        *field = format!("{parent}{dot}{field}");
        self
    }

    /// Prepends `operation`, which says what was being done, to the message.
    pub(crate) fn context(mut self, operation: impl fmt::Display) -> Self {
        let context = &mut Arc::make_mut(&mut self.0).context;
        *context = format!("{operation}: {context}");
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Converts another library's error. If its chain of sources contains an [`Error`] of this
    /// crate, returns that error. Otherwise returns a new error of `kind` whose message joins the
    /// messages of the whole chain.
    pub(crate) fn from_chain(kind: ErrorKind, error: &(dyn std::error::Error + 'static)) -> Self {
        let mut text = String::new();
        let mut next = Some(error);
        while let Some(current) = next {
            // `io::Error::source` skips the error that it wraps.
            let wrapped = current
                .downcast_ref::<io::Error>()
                .and_then(io::Error::get_ref);
            let current = wrapped.map_or(current, |inner| inner as _);
            if let Some(own_error) = current.downcast_ref::<Self>() {
                return own_error.clone();
            }
            let part = current.to_string();
            if !text.contains(&part) {
                text += if text.is_empty() { "" } else { ": " };
                text += &part;
            }
            next = current.source();
        }
        Self::new(kind, text)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ErrorInner {
            context,
            field,
            cause,
            ..
        } = &*self.0;
        let colon = if field.is_empty() { "" } else { ": " };
        write!(f, "{context}{field}{colon}{cause}")
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Invalid | ErrorKind::TooLarge => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::Denied | ErrorKind::Untrusted => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// Creates an [`Error`] from a kind and a format string: `error!(Invalid, "text {x}")`.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::runtime::error::Error::new(
            $crate::runtime::error::ErrorKind::$kind,
            format_args!($($text)+),
        )
    };
}

/// Returns early with an error unless the condition is true.
///
/// `Kind.at("Field")` names the field at fault, and `Kind.resolved_by("setting")` names the builder
/// method that would resolve the error.
macro_rules! ensure {
    ($condition:expr, $kind:ident.at($field:expr), $($text:tt)+) => {
        let condition: bool = $condition;
        if !condition {
            return Err($crate::runtime::error::error!($kind, $($text)+).at($field));
        }
    };
    ($condition:expr, $kind:ident.resolved_by($setting:expr), $($text:tt)+) => {
        let condition: bool = $condition;
        if !condition {
            return Err($crate::runtime::error::error!($kind, $($text)+).resolved_by($setting));
        }
    };
    ($condition:expr, $kind:ident, $($text:tt)+) => {
        let condition: bool = $condition;
        if !condition {
            return Err($crate::runtime::error::error!($kind, $($text)+));
        }
    };
}

pub(crate) use ensure;
pub(crate) use error;

/// Applies [`Error::at`] or [`Error::context`] to the error of a `Result`.
pub(crate) trait ResultExt<T> {
    fn at(self, parent: impl fmt::Display) -> Result<T>;
    fn context(self, operation: impl fmt::Display) -> Result<T>;
}

impl<T> ResultExt<T> for Result<T> {
    fn at(self, parent: impl fmt::Display) -> Self {
        self.map_err(|error| error.at(parent))
    }

    fn context(self, operation: impl fmt::Display) -> Self {
        self.map_err(|error| error.context(operation))
    }
}

/// Runs `check` on each item of the list called `field`, and collects the results. An error names
/// the item that failed as `field[index]`.
pub(crate) fn try_map_items<I: IntoIterator, T>(
    field: &str,
    items: I,
    mut check: impl FnMut(I::Item) -> Result<T>,
) -> Result<Vec<T>> {
    let numbered = items.into_iter().enumerate();
    numbered
        .map(|(index, item)| check(item).at(format_args!("{field}[{index}]")))
        .collect()
}

/// Displays untrusted text quoted, escaped and truncated, so that the text can neither forge a log
/// line nor flood the log.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CHARS: usize = 300;
        match self.0.char_indices().nth(MAX_CHARS) {
            Some((end, _)) => write!(f, "{:?}…", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}
