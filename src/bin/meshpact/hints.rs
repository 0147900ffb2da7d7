//! Hints that tell the user what to do about an error.
//!
//! The library's errors never name a flag of this program, so the program adds that advice.

use std::{error::Error as StdError, io, iter};

use meshpact::Error;
use rustls::{CertificateError, InvalidMessage};

/// Returns `error` with `hint` appended on a line of its own.
pub fn with_hint(error: &Error, hint: &str) -> Error {
    Error::new(error.kind(), format_args!("{error}\nhint: {hint}"))
}

/// Returns advice in terms of this program's flags, if `error` names a builder setting that would
/// resolve it.
pub fn setting_hint(error: &Error) -> Option<&'static str> {
    match error.setting()? {
        "acl" => {
            Some("start it with --acl, or let everyone do everything with --insecure-without-acl")
        }
        "ca_file" => Some("give --etcd-ca-file"),
        "datacenter" => Some("check --datacenter"),
        "external_ca" => Some("give --intermediate-cert or --vault-addr, as on the other servers"),
        "insecure_allow_remote" => Some("to allow this anyway, pass --insecure-allow-remote"),
        "node_address" => Some("give --advertise"),
        "node_name" => Some("give --node"),
        "tls" => Some("give --tls-cert and --tls-key, or allow that with --insecure-allow-remote"),
        _ => None,
    }
}

/// Returns a hint if `error` was caused by a common mistake in the TLS settings for a server or for
/// etcd. The messages of rustls and hyper do not tell the user which mistake they made.
pub fn tls_hint(error: &Error) -> Option<&'static str> {
    causes(error).find_map(|cause| {
        if let Some(tls_error) = cause.downcast_ref::<rustls::Error>() {
            return handshake_hint(tls_error);
        }
        // A TLS alert or an HTTP/2 frame does not parse as an HTTP/1 response.
        if cause.downcast_ref().is_some_and(hyper::Error::is_parse) {
            return Some(
                "the server speaks TLS, or this is a gRPC port; \
                 give the HTTP API as https://, with --ca-file",
            );
        }
        // The only gRPC calls at startup go to etcd. If etcd expects TLS, it closes a plaintext
        // connection, and the status of the call then wraps hyper's error.
        let status = cause.downcast_ref::<tonic::Status>()?;
        let is_connection_broken = status.source()?.is::<hyper::Error>();
        is_connection_broken.then_some("if etcd speaks TLS, write https:// and give --etcd-ca-file")
    })
}

/// Returns a hint if a TLS handshake failed because of an unknown issuer, another name or a plaintext
/// server.
fn handshake_hint(error: &rustls::Error) -> Option<&'static str> {
    match error {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => Some(
            "give the roots that signed the server's certificate: \
             --ca-file, or for etcd --etcd-ca-file, or the ca_file in a node's files",
        ),
        rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. }) => Some(
            "add that name to the server's certificate; with verify_server_hostname, an agent \
             expects server.DATACENTER.consul",
        ),
        // A plaintext response does not parse as a TLS record.
        rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType) => Some(
            "the server does not speak TLS; write http://, since a CA file makes HTTPS the default",
        ),
        _ => None,
    }
}

/// Iterates over the chain of errors that caused `error`, from the outermost to the innermost.
fn causes(error: &Error) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    iter::successors(error.source(), |&cause| {
        match cause.downcast_ref::<io::Error>() {
            // Use `get_ref`, because `io::Error::source` skips the wrapped error.
            Some(io_error) => io_error.get_ref().map(|wrapped| wrapped as _),
            None => cause.source(),
        }
    })
}
