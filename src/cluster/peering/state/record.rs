//! A peering as it is stored, and the rules by which its secrets and roots change. No I/O.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{
    model::{
        HostPort, Partition, PeerName, Scope, TrustDomain, address::Reach,
        peering::remote::RemoteCluster, sni,
    },
    parts::peering_token::Token,
    runtime::{
        error::{Error, Result, ensure, error},
        secret::Secret,
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// Which peering.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PeeringKey {
    pub(crate) partition: Partition,
    pub(crate) name: PeerName,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct PeeringRecord {
    #[serde(rename = "ID")]
    pub(crate) id: String,
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) stage: PeeringStage,
    /// Goes up when the other end may have become someone else. A stream from before may not write.
    pub(crate) epoch: u64,
    pub(crate) remote: RemoteCluster,
    pub(crate) over_loopback: bool,
    pub(crate) bundle: Option<StoredBundle>,
    pub(crate) role: PeeringRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PeeringStage {
    Live,
    Deleting,
    Terminated,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct StoredBundle {
    pub(crate) trust_domain: TrustDomain,
    pub(crate) partition: Partition,
    pub(crate) roots: Vec<String>,
    /// Whether a later bundle must claim the same identities. A new token lifts this once.
    pub(super) pinned: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum PeeringRole {
    Acceptor(AcceptorSecrets),
    Dialer(DialerConfig),
}

/// The acceptor's secrets, as digests. An empty slot authorises nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct AcceptorSecrets {
    establishment: Option<IssuedSecret>,
    pending: Option<IssuedSecret>,
    active: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct IssuedSecret {
    pub(crate) digest: Secret,
    pub(crate) expires: Option<SystemTime>,
    /// Whether the token's addresses were loopback. The socket cannot tell: a local proxy in front of
    /// the peering port makes every peer look local.
    pub(crate) over_loopback: bool,
}

/// How a dialer reaches its acceptor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct DialerConfig {
    #[serde(rename = "PeerID")]
    pub(crate) peer_id: String,
    pub(crate) server_name: String,
    /// The token's at first, then those of the latest bundle.
    pub(crate) roots: Vec<String>,
    pub(crate) addresses: Vec<HostPort>,
    /// Whether an operator chose the addresses, so that announcements may not displace them.
    manual: bool,
    pub(crate) secret: Secret,
}

impl PeeringKey {
    pub(crate) fn scope(&self) -> Scope {
        Scope::new(self.partition.clone(), Some(self.name.clone()))
    }

    /// The key of `part` of this peering's own state: `record`, `list`, `contact` or `activity`.
    pub(crate) fn store_key(&self, part: &str) -> String {
        format!("peering/{}/{}/{part}", self.partition, self.name)
    }

    pub(crate) fn import_prefix(&self) -> String {
        format!("import/{}/{}/", self.partition, self.name)
    }

    /// Splits `<table>/<partition>/<name>/<rest>`.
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
            role,
        }
    }

    /// Refuses to reuse a name that is being deleted or that has the other role.
    pub(crate) fn check_reusable_as_acceptor(&self) -> Result<()> {
        self.check_not_deleting()?;
        ensure!(
            self.dialer_config().is_none(),
            Conflict,
            "it was made with the other cluster's token; delete it first, or use another name"
        );
        Ok(())
    }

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
            "it is being deleted; try again in a moment"
        );
        Ok(())
    }

    /// Refuses to hand a live peering, and with it that name's exports, to another cluster.
    pub(crate) fn check_same_cluster(&self, new: &DialerConfig) -> Result<()> {
        let domain = |config: &DialerConfig| sni::peering_trust_domain(&config.server_name);
        ensure!(
            self.stage != PeeringStage::Live
                || self
                    .dialer_config()
                    .is_none_or(|old| domain(old) == domain(new)),
            Conflict,
            "the token is from another cluster than this peering is with; delete it first, or use another name"
        );
        Ok(())
    }

    /// The roots of whoever held this acceptor's last token, until the new holder has sent its own.
    pub(crate) fn inherited_bundle(&self) -> Option<&StoredBundle> {
        self.bundle
            .as_ref()
            .filter(|bundle| !bundle.pinned && self.dialer_config().is_none())
    }

    pub(crate) fn dialer_config(&self) -> Option<&DialerConfig> {
        match &self.role {
            PeeringRole::Dialer(config) => Some(config),
            PeeringRole::Acceptor(_) => None,
        }
    }

    pub(crate) fn acceptor_secrets_mut(&mut self) -> Option<&mut AcceptorSecrets> {
        match &mut self.role {
            PeeringRole::Acceptor(secrets) => Some(secrets),
            PeeringRole::Dialer(_) => None,
        }
    }

    /// Whether anyone has ever opened a stream to this acceptor.
    pub(super) fn has_been_opened(&self) -> bool {
        matches!(&self.role, PeeringRole::Acceptor(secrets) if secrets.active.is_some())
    }

    /// Checks the secret of a stream. The first use of a pending one retires the one before it.
    pub(crate) fn authenticate_stream(
        &mut self,
        secret: &Secret,
        remote: &RemoteCluster,
    ) -> Result<()> {
        let digest = secret.digest();
        let secrets = self
            .acceptor_secrets_mut()
            .ok_or_else(|| error!(Invalid, "that peering is dialed from this side"))?;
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

    /// Takes on a token that has been exchanged. Returns whether the acceptor is the one from before.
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

    /// Moves to a final stage, and forgets the secrets and the roots.
    pub(crate) fn end(&mut self, stage: PeeringStage) {
        self.stage = stage;
        self.bundle = None;
        match &mut self.role {
            PeeringRole::Acceptor(secrets) => *secrets = AcceptorSecrets::default(),
            PeeringRole::Dialer(config) => config.secret = Secret::default(),
        }
    }

    /// Replaces the peer's roots, unless it now claims to be someone else.
    pub(crate) fn set_bundle(&mut self, bundle: &TrustBundle, partition: &Partition) -> Result<()> {
        let claimed = bundle.trust_domain();
        if let Some(old) = self.bundle.as_ref().filter(|old| old.pinned) {
            ensure!(
                (&old.trust_domain, &old.partition) == (claimed, partition),
                Untrusted.at("TrustDomain"),
                "this peering is with partition {} of {}; becoming partition {partition} of {claimed} takes a new token",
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
                "{claimed} is not the token's {expected}"
            );
            config.roots = bundle.to_pem();
        }
        self.bundle = Some(StoredBundle {
            trust_domain: claimed.clone(),
            partition: partition.clone(),
            roots: bundle.to_pem(),
            pinned: true,
        });
        Ok(())
    }

    /// Takes on the addresses that an acceptor announces, as far as it may send us there.
    pub(crate) fn set_addresses(&mut self, advertised: &[HostPort]) -> Result<()> {
        let reach = Reach::of_peer(self.over_loopback);
        match &mut self.role {
            PeeringRole::Acceptor(_) => {
                ensure!(
                    advertised.is_empty(),
                    Invalid.at("Addresses"),
                    "the side that issued the token does not dial"
                );
            }
            PeeringRole::Dialer(config) if config.manual => {}
            PeeringRole::Dialer(config) => {
                let usable: Vec<_> = advertised
                    .iter()
                    .filter(|address| reach.check_literal(address).is_ok())
                    .cloned()
                    .collect();
                ensure!(
                    !usable.is_empty(),
                    Invalid.at("Addresses"),
                    "none may be dialed, so the earlier ones stay"
                );
                config.addresses = usable;
            }
        }
        Ok(())
    }

    pub(super) fn peer_bundle(&self, name: &PeerName) -> Result<Option<PeerBundle>> {
        let Some(stored) = &self.bundle else {
            return Ok(None);
        };
        Ok(Some(PeerBundle {
            peer: name.clone(),
            bundle: TrustBundle::from_pem(stored.trust_domain.clone(), &stored.roots)?,
            exported_partition: stored.partition.clone(),
            over_loopback: self.over_loopback,
        }))
    }

    fn unpin_bundle(&mut self) {
        if let Some(bundle) = &mut self.bundle {
            bundle.pinned = false;
        }
    }
}

impl AcceptorSecrets {
    /// Replaces any unused token. A live stream is not affected.
    pub(crate) fn set_establishment_secret(&mut self, issued_secret: IssuedSecret) {
        self.establishment = Some(issued_secret);
    }

    /// Whether `secret` is the one that streams are opened with.
    pub(crate) fn is_active(&self, secret: &Secret) -> bool {
        self.active.as_ref() == Some(&secret.digest())
    }

    /// Trades the token's secret for a stream secret, once.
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

/// The same words for every cause, so that a stranger learns nothing about which peerings exist.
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

    /// With the token's own secret, which is good for the exchange only.
    pub(crate) fn from_token(token: &Token) -> Self {
        let content = &token.content;
        Self {
            peer_id: content.peer_id.clone(),
            server_name: content.server_name.clone(),
            roots: content.roots.clone(),
            addresses: content.addresses().to_vec(),
            manual: !content.manual_server_addresses.is_empty(),
            secret: content.establishment_secret.clone(),
        }
    }
}
