//! The peering token: base64 of a JSON object.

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
        address::Reach,
        document::{Document, UnknownKeys},
        files::text,
        name::check_labels,
        peering::remote::RemoteCluster,
    },
    runtime::{
        error::{Error, Result, ResultExt, each, ensure, error},
        secret::Secret,
    },
    tls::pem,
};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
pub(crate) const MAX_ADDRESSES: usize = 256;

/// What one cluster hands another so that they can peer. It is a secret until it has been used.
///
/// Parsing forgives what copying and shells do to text: line breaks, a byte order mark, UTF-16,
/// surrounding quotes, and the API's `{"PeeringToken": "…"}` around it. There is no `Display`, so
/// that a token cannot reach a log by accident: see [`expose`](Self::expose).
#[derive(Clone)]
pub struct Token {
    text: Secret,
    pub(crate) content: Arc<TokenJson>,
}

/// In the order in which Consul writes it.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct TokenJson {
    #[serde(rename = "CA")]
    pub(crate) roots: Vec<String>,
    #[serde(serialize_with = "null_if_empty")]
    pub(crate) manual_server_addresses: Vec<HostPort>,
    #[serde(serialize_with = "null_if_empty")]
    pub(crate) server_addresses: Vec<HostPort>,
    pub(crate) server_name: String,
    #[serde(rename = "PeerID")]
    pub(crate) peer_id: String,
    pub(crate) establishment_secret: Secret,
    pub(crate) remote: RemoteCluster,
}

impl Token {
    /// The longest input that is looked at.
    pub const MAX_BYTES: usize = 1 << 20;

    /// Reads a token from the contents of a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).context("bad peering token")
    }

    /// The token as text, to hand to the other cluster.
    pub fn expose(&self) -> &str {
        self.text.expose()
    }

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

/// The base64 alone.
fn extract_base64(text: &str) -> Result<Secret> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct TokenResponse {
        peering_token: Secret,
    }
    // Before the JSON is parsed, because a wrapped line breaks a JSON string too.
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
    /// The addresses to dial: the operator's if there are any.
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
        each("CA", &self.roots, |pem| {
            pem::from_pem(pem).map_err(|cause| {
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
        let dialable = self
            .addresses()
            .iter()
            .map(|address| Reach::LoopbackPeer.check_literal(address));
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
