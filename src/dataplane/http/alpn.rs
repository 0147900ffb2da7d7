//! The ALPN protocols by which two meshpact processes recognise each other.
//!
//! Negotiating the standard `h2` would prove nothing: Consul's built-in proxy accepts `h2` for any
//! service, and then passes the bytes to the application unchanged.

const MESHPACT_V1: &[u8] = b"meshpact-h2";
const MESHPACT_V2: &[u8] = b"meshpact-h2-v2";
const MESHPACT_TCP: &[u8] = b"meshpact-tcp";
const MESHPACT_TUNNEL: &[u8] = b"meshpact-tunnel";

/// Every HTTP protocol that meshpact speaks, in order of preference.
pub(crate) const HTTP_PROTOCOLS: &[&[u8]] = &[MESHPACT_V2, MESHPACT_V1, b"h2", b"http/1.1"];
/// The protocols to offer when only HTTP/2 will do. A Consul gateway whose own protocol is `http` would
/// select `http/1.1` if that were offered. If it can select nothing, it detects the version instead.
pub(super) const HTTP2_ONLY: &[&[u8]] = &[MESHPACT_V2, MESHPACT_V1, b"h2"];
/// The protocols to offer for HTTP/2 if the server is meshpact, and HTTP/1.1 otherwise.
pub(super) const MESHPACT_OR_HTTP1: &[&[u8]] = &[MESHPACT_V2, MESHPACT_V1, b"http/1.1"];

/// The protocol to offer for a carrier, which carries many TCP calls.
pub(crate) const CARRIER_PROTOCOLS: &[&[u8]] = &[MESHPACT_TCP];
/// The protocol to offer for the tunnel of a dial-out gateway.
pub(crate) const TUNNEL_PROTOCOLS: &[&[u8]] = &[MESHPACT_TUNNEL];

/// What a TLS handshake has revealed about the other end of a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Alpn {
    /// The other end may be any program.
    Standard,
    /// The other end is meshpact, and speaks HTTP/2 whatever the service's protocol is.
    MeshpactV1,
    /// In addition, the other end understands the headers that carry an HTTP/1.1 message's spelling
    /// and reason phrase, and passes on `100 Continue`.
    MeshpactV2,
    /// The other end is meshpact, and the connection is a carrier: it has a `CONNECT` stream for each
    /// TCP call.
    Carrier,
    /// The connection is the tunnel of a dial-out gateway. It is a carrier in the opposite direction: the
    /// TLS server is the HTTP/2 client.
    Tunnel,
}

impl Alpn {
    pub(crate) fn from_protocol(protocol: Option<&[u8]>) -> Self {
        match protocol {
            Some(MESHPACT_V1) => Self::MeshpactV1,
            Some(MESHPACT_V2) => Self::MeshpactV2,
            Some(MESHPACT_TCP) => Self::Carrier,
            Some(MESHPACT_TUNNEL) => Self::Tunnel,
            _ => Self::Standard,
        }
    }

    pub(crate) fn is_meshpact(self) -> bool {
        self != Self::Standard
    }
}
