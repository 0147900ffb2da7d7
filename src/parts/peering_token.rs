//! Parses, validates and encodes peering tokens. As in Consul, a token is a base64-encoded JSON
//! object.

use std::{fmt, str::FromStr, sync::Arc};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use serde::{Deserialize, Serialize, Serializer};
use zeroize::Zeroizing;

use crate::{
    model::{
        HostPort,
        address::DialPolicy,
        document::{Document, UnknownKeys},
        files::text,
        name::check_labels,
        peering::remote::RemoteCluster,
    },
    runtime::{
        error::{Error, Result, ResultExt, ensure, error, try_map_items},
        secret::Secret,
    },
    tls::pem,
};

/// Standard base64 that decodes with or without padding.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
/// The maximum number of server addresses that a peer may supply.
pub(crate) const MAX_ADDRESSES: usize = 256;

/// A peering token, which one cluster generates and another uses to establish a peering with it.
/// Keep the token secret until it has been used.
///
/// Parsing tolerates the ways in which copying and shells alter text: line breaks, a byte order
/// mark, UTF-16 encoding and surrounding quotes. It also accepts the HTTP API's whole
/// `{"PeeringToken": "…"}` response.
///
/// The type does not implement `Display`, so that a token cannot be logged by accident. Use
/// [`expose`](Self::expose) to get its text.
#[derive(Clone)]
pub struct Token {
    /// The base64 form of `content`.
    text: Secret,
    pub(crate) content: Arc<TokenJson>,
}

/// The decoded content of a token. The fields are in the order in which Consul writes them.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct TokenJson {
    /// The issuing cluster's root certificates, in PEM.
    #[serde(rename = "CA")]
    pub(crate) roots: Vec<String>,
    /// Addresses chosen by the operator. If there are any, they replace `server_addresses`.
    #[serde(serialize_with = "null_if_empty")]
    pub(crate) manual_server_addresses: Vec<HostPort>,
    #[serde(serialize_with = "null_if_empty")]
    pub(crate) server_addresses: Vec<HostPort>,
    /// The TLS server name of the issuing cluster's peering port.
    pub(crate) server_name: String,
    /// The ID that the issuing cluster gave to this peering.
    #[serde(rename = "PeerID")]
    pub(crate) peer_id: String,
    /// The single-use secret with which the dialing cluster authenticates when it redeems the
    /// token.
    pub(crate) establishment_secret: Secret,
    pub(crate) remote: RemoteCluster,
}

impl Token {
    /// The maximum size of the input to [`from_bytes`](Self::from_bytes). Larger input is rejected
    /// without being parsed.
    pub const MAX_BYTES: usize = 1 << 20;

    /// Parses a token from raw bytes, such as the contents of a file.
    ///
    /// # Errors
    ///
    /// Fails with `TooLarge` if the input exceeds [`MAX_BYTES`](Self::MAX_BYTES), and with
    /// `Invalid` if it is not a token.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).context("bad peering token")
    }

    /// Returns the token's secret text, to be passed to the other cluster.
    pub fn expose(&self) -> &str {
        self.text.expose()
    }

    /// Validates `content` and encodes it as a token.
    pub(crate) fn new(content: TokenJson) -> Result<Self> {
        content.validate()?;
        let json = serde_json::to_vec(&content)
            .map_err(|_| error!(Internal, "cannot encode the token"))?;
        Ok(Self {
            text: Secret::new(BASE64.encode(Zeroizing::new(json))),
            content: Arc::new(content),
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= Self::MAX_BYTES, TooLarge, "it is over 1 MiB");
        let text = extract_base64(&text::decode(bytes)?)?;
        ensure!(!text.expose().is_empty(), Invalid, "it is empty");
        let json = BASE64.decode(text.expose()).map(Zeroizing::new);
        let json = json.map_err(|_| {
            error!(
                Invalid,
                "it is not base64; was all of it copied, and nothing else?"
            )
        })?;
        let document = Document::from_json(&json);
        let document = document
            .map_err(|_| error!(Invalid, "it does not decode to JSON; was all of it copied?"))?;
        let content: TokenJson = document.read(UnknownKeys::Ignore)?;
        content.validate()?;
        Ok(Self {
            text,
            content: Arc::new(content),
        })
    }
}

/// Returns the token's base64 text, without whitespace, surrounding quotes or the HTTP API's JSON
/// wrapper.
fn extract_base64(text: &str) -> Result<Secret> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct TokenResponse {
        peering_token: Secret,
    }
    // Remove whitespace before parsing any JSON, because line wrapping can also put a line break
    // inside a JSON string.
    let compact = Secret::new(text.split_whitespace().collect());
    let unquoted = compact
        .expose()
        .trim_matches(['"', '\'', '`', '“', '”', '‘', '’']);
    if !unquoted.starts_with('{') {
        return Ok(Secret::new(unquoted.into()));
    }
    let document = Document::from_json(unquoted.as_bytes())?;
    ensure!(
        document.get("EstablishmentSecret").is_none(),
        Invalid,
        "it has been base64-decoded; pass it as it was issued"
    );
    Ok(document
        .read::<TokenResponse>(UnknownKeys::Ignore)?
        .peering_token)
}

impl TokenJson {
    /// Returns the addresses to dial. Addresses chosen by the operator take precedence.
    pub(crate) fn addresses(&self) -> &[HostPort] {
        match self.manual_server_addresses.as_slice() {
            [] => &self.server_addresses,
            manual => manual,
        }
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            !self.roots.is_empty(),
            Invalid.at("CA"),
            "is empty, which would mean peering without TLS"
        );
        try_map_items("CA", &self.roots, |pem| {
            pem::certificates_from_pem(pem).map_err(|cause| {
                Error::new(
                    cause.kind(),
                    format_args!("{cause}; was all of it copied, unchanged?"),
                )
            })
        })?;
        let field = if self.manual_server_addresses.is_empty() {
            "ServerAddresses"
        } else {
            "ManualServerAddresses"
        };
        ensure!(
            !self.addresses().is_empty(),
            Invalid.at(field),
            "there is no address to dial"
        );
        ensure!(
            self.addresses().len() <= MAX_ADDRESSES,
            TooLarge.at(field),
            "more than {MAX_ADDRESSES} addresses"
        );
        // The token is usable if the dial policy allows at least one of its addresses. Loopback
        // addresses count, because the issuing cluster may be on this machine.
        let dialable = self
            .addresses()
            .iter()
            .map(|address| DialPolicy::LoopbackPeer.check_literal(address));
        dialable.reduce(Result::or).unwrap_or(Ok(())).at(field)?;
        check_labels(&self.server_name)
            .map_err(|rule| error!(Invalid, "is not a DNS name: {rule}").at("ServerName"))?;
        ensure!(
            !self.peer_id.is_empty(),
            Invalid.at("PeerID"),
            "is required"
        );
        ensure!(
            !self.establishment_secret.expose().is_empty(),
            Invalid.at("EstablishmentSecret"),
            "is required"
        );
        Ok(())
    }
}

/// Serialises an empty list as `null`, as Consul does.
fn null_if_empty<S: Serializer>(addresses: &[HostPort], serializer: S) -> Result<S::Ok, S::Error> {
    Some(addresses)
        .filter(|addresses| !addresses.is_empty())
        .serialize(serializer)
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_bytes(text.as_bytes())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let content = &self.content;
        let mut token = f.debug_struct("Token");
        token
            .field("server_name", &content.server_name)
            .field("addresses", &content.addresses())
            .finish_non_exhaustive()
    }
}
