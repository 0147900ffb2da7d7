//! The stored record of a peering, and the rules by which its secrets and roots change. No I/O.
//!
//! The *acceptor* is the side that generated the token, and the *dialer* is the side that used it.
//! The token carries a one-time *establishment secret*. The dialer *exchanges* that secret with the
//! acceptor for a *stream secret*, which authenticates each peering stream from then on.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        HostPort, IdMapping, Partition, PeerName, Scope, TrustDomain, address::DialPolicy,
        is_default, peering::remote::RemoteCluster, sni,
    },
    parts::peering_token::Token,
    runtime::{
        error::{Error, Result, ensure, error},
        secret::Secret,
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// Identifies a peering by its local partition and the local name for the peer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeeringKey {
    pub(crate) partition: Partition,
    pub(crate) name: PeerName,
}

/// The stored state of one peering.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct PeeringRecord {
    /// A UUID that distinguishes this peering from earlier and later peerings of the same name.
    #[serde(rename = "ID")]
    pub(crate) id: String,
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) stage: PeeringStage,
    /// A counter that increases whenever a new token may have put a different cluster at the other
    /// end. A stream that was opened in an earlier epoch may no longer write to the store.
    pub(crate) epoch: u64,
    /// The peer's datacenter and partition, as the peer reported them.
    pub(crate) remote: RemoteCluster,
    /// Whether the peer is on this machine, and so may advertise loopback addresses for us to dial.
    pub(crate) over_loopback: bool,
    /// The peer's trust bundle, once the peer has sent it.
    pub(crate) bundle: Option<StoredBundle>,
    /// The addresses at which the peer's gateways accept tunnels, once the peer has sent them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) gateway_addresses: Vec<HostPort>,
    pub(crate) role: PeeringRole,
}

/// Whether a peering is still in force.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PeeringStage {
    Live,
    /// An operator has deleted the peering on this side, and the leader has yet to remove the
    /// record.
    Deleting,
    /// The peer has deleted the peering. The record stays until an operator deletes it here too.
    Terminated,
}

/// A peer's trust domain and CA roots, and the partition that the peer exports from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct StoredBundle {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) partition: Partition,
    pub(crate) roots: Vec<String>,
    #[serde(rename = "IDMapping", default, skip_serializing_if = "is_default")]
    id_mapping: IdMapping,
    /// Whether later bundles must name the same trust domain and partition. Using a new token
    /// clears this flag until the next bundle arrives.
    pub(super) pinned: bool,
}

/// This cluster's role in a peering, with the state that only that role needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PeeringRole {
    Acceptor(AcceptorSecrets),
    Dialer(DialerConfig),
}

/// The digests of the secrets that an acceptor recognises. A field that is `None` matches no
/// secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct AcceptorSecrets {
    /// The one-time secret in the latest token, until a dialer exchanges it.
    establishment: Option<IssuedSecret>,
    /// The stream secret that the exchange returned, until a dialer opens a stream with it.
    pending: Option<IssuedSecret>,
    /// The stream secret that the dialer currently uses.
    active: Option<Secret>,
}

/// A secret that the acceptor has issued and the dialer has not used yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct IssuedSecret {
    /// The digest of the secret. The acceptor does not store the secret itself.
    pub(crate) digest: Secret,
    pub(crate) expires: Option<SystemTime>,
    /// Whether all the token's addresses were loopback addresses. The dialer's socket address
    /// cannot show whether the peer is local, because a local proxy in front of the peering port
    /// makes every peer look local.
    pub(crate) over_loopback: bool,
}

/// What a dialer needs in order to reach its acceptor and authenticate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct DialerConfig {
    /// The ID of the acceptor's record of this peering.
    #[serde(rename = "PeerID")]
    pub(crate) peer_id: String,
    /// The TLS server name of the acceptor's peering port, which contains its trust domain.
    pub(crate) server_name: String,
    /// The roots that verify the acceptor's TLS certificate. They come from the token at first, and
    /// later from the acceptor's latest trust bundle.
    pub(crate) roots: Vec<String>,
    pub(crate) addresses: Vec<HostPort>,
    /// Whether an operator chose the addresses. If so, the addresses that the acceptor advertises
    /// do not replace them.
    manual: bool,
    /// The addresses that the acceptor advertises, if `manual` is set. They are shown, and never dialed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) unused_addresses: Vec<HostPort>,
    /// The token's establishment secret before the exchange, and the stream secret after it.
    pub(crate) secret: Secret,
}

impl PeeringKey {
    /// Returns the catalog scope that this peering's services are imported into.
    pub(crate) fn scope(&self) -> Scope {
        Scope::new(self.partition.clone(), Some(self.name.clone()))
    }

    /// Returns the store key of one `part` of this peering's state: `record`, `list` (the imported
    /// services' names), `contact` (when a message last arrived) or `activity`. An empty `part`
    /// gives the prefix of them all.
    pub(crate) fn store_key(&self, part: &str) -> String {
        format!("peering/{}/{}/{part}", self.partition, self.name)
    }

    /// Returns the prefix of the store keys of this peering's imported services.
    pub(crate) fn import_prefix(&self) -> String {
        format!("import/{}/{}/", self.partition, self.name)
    }

    /// Splits a store key of the form `<table>/<partition>/<name>/<rest>` into the peering's key
    /// and `<rest>`.
    pub(crate) fn parse(key: &str) -> Result<(Self, &str)> {
        let mut parts = key.splitn(4, '/').skip(1);
        let mut next = || {
            parts
                .next()
                .ok_or_else(|| error!(Internal, "the stored key {key:?} is malformed"))
        };
        let partition = next()?.parse()?;
        let name = next()?.parse()?;
        let rest = next()?;
        Ok((Self { partition, name }, rest))
    }
}

impl PeeringRecord {
    pub(crate) fn new(role: PeeringRole, meta: &BTreeMap<String, String>) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            meta: meta.clone(),
            stage: PeeringStage::Live,
            epoch: 0,
            remote: RemoteCluster::default(),
            over_loopback: false,
            bundle: None,
            gateway_addresses: Vec::new(),
            role,
        }
    }

    /// Checks that a new token may be generated for this existing peering.
    pub(crate) fn check_reusable_as_acceptor(&self) -> Result<()> {
        self.check_not_deleting()?;
        ensure!(
            self.dialer_config().is_none(),
            Conflict,
            "the peering was established with the other cluster's token; delete it first, or use \
             another name"
        );
        Ok(())
    }

    /// Checks that this existing peering may be established again with a new token.
    pub(crate) fn check_reusable_as_dialer(&self) -> Result<()> {
        self.check_not_deleting()?;
        ensure!(
            self.dialer_config().is_some(),
            Conflict,
            "this cluster has issued a token under that name; delete it first, or use another name"
        );
        Ok(())
    }

    fn check_not_deleting(&self) -> Result<()> {
        ensure!(
            self.stage != PeeringStage::Deleting,
            Conflict,
            "the peering is being deleted; try again in a moment"
        );
        Ok(())
    }

    /// Fails if `new` would connect a live peering to a different cluster, which would then receive
    /// everything that is exported to this peer name.
    pub(crate) fn check_same_cluster(&self, new: &DialerConfig) -> Result<()> {
        let domain = |config: &DialerConfig| sni::peering_trust_domain(&config.server_name);
        ensure!(
            self.stage != PeeringStage::Live
                || self
                    .dialer_config()
                    .is_none_or(|old| domain(old) == domain(new)),
            Conflict,
            "the token is from a different cluster than the existing peering; delete it first, or \
             use another name"
        );
        Ok(())
    }

    /// Returns the previous dialer's bundle during a handover: that is, after a dialer has
    /// connected to this acceptor with a new token, and before that dialer has sent its own bundle.
    pub(crate) fn inherited_bundle(&self) -> Option<&StoredBundle> {
        self.bundle
            .as_ref()
            .filter(|bundle| !bundle.pinned && self.dialer_config().is_none())
    }

    /// Returns the dialer's settings, or `None` if this side is the acceptor.
    pub(crate) fn dialer_config(&self) -> Option<&DialerConfig> {
        match &self.role {
            PeeringRole::Dialer(config) => Some(config),
            PeeringRole::Acceptor(_) => None,
        }
    }

    /// Returns the acceptor's secrets, or `None` if this side is the dialer.
    pub(crate) fn acceptor_secrets_mut(&mut self) -> Option<&mut AcceptorSecrets> {
        match &mut self.role {
            PeeringRole::Acceptor(secrets) => Some(secrets),
            PeeringRole::Dialer(_) => None,
        }
    }

    /// Returns whether this side is the acceptor and a dialer has ever opened a stream to it.
    pub(super) fn has_been_opened(&self) -> bool {
        matches!(&self.role, PeeringRole::Acceptor(secrets) if secrets.active.is_some())
    }

    /// Checks the secret with which a dialer opens a stream. The first use of the pending secret
    /// makes it the active secret, which revokes the previous active secret and starts a new epoch.
    pub(crate) fn authenticate_stream(
        &mut self,
        secret: &Secret,
        remote: &RemoteCluster,
    ) -> Result<()> {
        let digest = secret.digest();
        let secrets = self.acceptor_secrets_mut().ok_or_else(|| {
            error!(
                Invalid,
                "this cluster is the dialer of that peering, not the acceptor"
            )
        })?;
        if secrets.active.as_ref() == Some(&digest) {
            return Ok(());
        }
        let pending = secrets.pending.take_if(|pending| pending.digest == digest);
        let pending = pending.ok_or_else(|| {
            error!(
                Denied,
                "the stream secret is not valid; establish again with a new token"
            )
        })?;
        secrets.active = Some(digest);
        self.epoch += 1;
        self.over_loopback = pending.over_loopback;
        self.remote = remote.clone();
        self.unpin_bundle();
        Ok(())
    }

    /// Adopts the settings from a token whose secret has just been exchanged, and makes the peering
    /// live.
    ///
    /// Returns `true` if the peering was already live and the token is for the same record on the
    /// same acceptor as before. Otherwise the caller must delete the old imports.
    pub(crate) fn reestablish(&mut self, config: DialerConfig) -> bool {
        let is_same_acceptor = self.stage == PeeringStage::Live
            && self.dialer_config().is_some_and(|old| {
                old.peer_id == config.peer_id && old.server_name == config.server_name
            });
        if !is_same_acceptor {
            self.epoch += 1;
            self.bundle = None;
        }
        self.stage = PeeringStage::Live;
        self.role = PeeringRole::Dialer(config);
        self.unpin_bundle();
        is_same_acceptor
    }

    /// Moves the peering to `Deleting` or `Terminated`, and erases its secrets and the peer's
    /// bundle.
    pub(crate) fn end(&mut self, stage: PeeringStage) {
        self.stage = stage;
        self.bundle = None;
        self.gateway_addresses.clear();
        match &mut self.role {
            PeeringRole::Acceptor(secrets) => *secrets = AcceptorSecrets::default(),
            PeeringRole::Dialer(config) => config.secret = Secret::default(),
        }
    }

    /// Replaces the peer's trust bundle. Fails if the stored bundle is
    /// [pinned](StoredBundle::pinned) and the new bundle names a different trust domain or
    /// partition. On the dialer, also fails if the trust domain differs from the token's.
    pub(crate) fn set_bundle(&mut self, bundle: &TrustBundle, partition: &Partition) -> Result<()> {
        let claimed = bundle.trust_domain();
        if let Some(old) = self.bundle.as_ref().filter(|old| old.pinned) {
            ensure!(
                (&old.trust_domain, &old.partition) == (claimed, partition),
                Untrusted.at("TrustDomain"),
                "this peering is with partition {} of {}; changing to partition {partition} of \
                 {claimed} requires a new token",
                old.partition,
                old.trust_domain
            );
        }
        if let PeeringRole::Dialer(config) = &mut self.role {
            let expected =
                sni::peering_trust_domain(&config.server_name).unwrap_or_else(|| claimed.clone());
            ensure!(
                *claimed == expected,
                Untrusted.at("TrustDomain"),
                "{claimed} differs from the token's trust domain {expected}"
            );
            config.roots = bundle.to_pem();
        }
        self.bundle = Some(StoredBundle {
            trust_domain: claimed.clone(),
            partition: partition.clone(),
            roots: bundle.to_pem(),
            id_mapping: bundle.id_mapping().clone(),
            pinned: true,
        });
        Ok(())
    }

    /// Returns whether an operator has said, in the peering's metadata, that the peer has namespaces.
    pub(crate) fn declares_namespaces(&self) -> bool {
        self.meta.get("namespaces").is_some_and(|it| it == "true")
    }

    /// Adopts the addresses that the acceptor advertises, except those that a peer is not allowed
    /// to direct us to, such as link-local addresses.
    pub(crate) fn set_addresses(&mut self, advertised: &[HostPort]) -> Result<()> {
        let dial_policy = DialPolicy::for_peer(self.over_loopback);
        match &mut self.role {
            PeeringRole::Acceptor(_) => {
                ensure!(
                    advertised.is_empty(),
                    Invalid.at("Addresses"),
                    "only the side that issued the token may advertise addresses"
                );
            }
            PeeringRole::Dialer(config) if config.manual => {
                config.unused_addresses = advertised.to_vec()
            }
            PeeringRole::Dialer(config) => {
                let allowed_addresses: Vec<_> = advertised
                    .iter()
                    .filter(|address| dial_policy.check_literal(address).is_ok())
                    .cloned()
                    .collect();
                ensure!(
                    !allowed_addresses.is_empty(),
                    Invalid.at("Addresses"),
                    "no advertised address may be dialed, so the previous addresses are kept"
                );
                config.addresses = allowed_addresses;
            }
        }
        Ok(())
    }

    /// Parses the stored bundle, if there is one.
    pub(super) fn peer_bundle(&self, name: &PeerName) -> Result<Option<PeerBundle>> {
        let Some(stored) = &self.bundle else {
            return Ok(None);
        };
        Ok(Some(PeerBundle {
            peer: name.clone(),
            bundle: TrustBundle::from_pem(stored.trust_domain.clone(), &stored.roots)?
                .with_id_mapping(stored.id_mapping.clone()),
            exported_partition: stored.partition.clone(),
            over_loopback: self.over_loopback,
        }))
    }

    /// Allows the peer's next bundle to name a different trust domain or partition.
    fn unpin_bundle(&mut self) {
        if let Some(bundle) = &mut self.bundle {
            bundle.pinned = false;
        }
    }
}

impl AcceptorSecrets {
    /// Records the secret of a new token, which invalidates any unused token. A connected stream is
    /// not affected.
    pub(crate) fn set_establishment_secret(&mut self, issued_secret: IssuedSecret) {
        self.establishment = Some(issued_secret);
    }

    /// Returns whether `secret` is the current stream secret.
    pub(crate) fn is_active(&self, secret: &Secret) -> bool {
        self.active.as_ref() == Some(&secret.digest())
    }

    /// Exchanges the token's establishment secret for a new stream secret. Each token can be
    /// exchanged only once.
    pub(crate) fn exchange(&mut self, secret: &Secret, now: SystemTime) -> Result<Secret> {
        let digest = secret.digest();
        let issued_secret = self
            .establishment
            .take_if(|issued_secret| issued_secret.digest == digest);
        let issued_secret = issued_secret.ok_or_else(token_refused_error)?;
        ensure!(
            issued_secret.expires.is_none_or(|expiry| now < expiry),
            Denied,
            "the token has expired"
        );
        let stream_secret = Secret::random();
        self.pending = Some(IssuedSecret {
            digest: stream_secret.digest(),
            expires: None,
            ..issued_secret
        });
        Ok(stream_secret)
    }
}

/// Returns the error for an unrecognised token. The message is the same for every cause, so that an
/// unauthenticated client cannot learn which peerings exist.
pub(crate) fn token_refused_error() -> Error {
    error!(
        Denied,
        "the token has been used, replaced by a newer one, or withdrawn"
    )
}

impl DialerConfig {
    pub(crate) fn has_server_name(&self, server_name: &str) -> bool {
        self.server_name.eq_ignore_ascii_case(server_name)
    }

    /// Returns the settings in `token`. Their `secret` is the establishment secret, which is valid
    /// only for the secret exchange.
    pub(crate) fn from_token(token: &Token) -> Self {
        let content = &token.content;
        Self {
            peer_id: content.peer_id.clone(),
            server_name: content.server_name.clone(),
            roots: content.roots.clone(),
            addresses: content.addresses().to_vec(),
            manual: !content.manual_server_addresses.is_empty(),
            unused_addresses: Vec::new(),
            secret: content.establishment_secret.clone(),
        }
    }
}
