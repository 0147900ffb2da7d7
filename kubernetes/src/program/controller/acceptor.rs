//! Carries out a `PeeringAcceptor`: puts a peering token in a Secret.
//!
//! A new token cancels the previous one, which somebody may be carrying to the other cluster. So each version
//! of the resource gets one token. That it has been issued is recorded twice: in the Secret, in the same write
//! as the token, and then in the resource's status, because people delete a Secret once they have copied it.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{ResourceExt, api::PostParams};
use meshpact::{Error, ErrorKind, Peering, PeeringState, Result, TokenRequest};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Controller,
    peerings::{PeeringResource, SecretRef, VERSION, condition_of},
    status::Condition,
};
use crate::{config::resource::Header, error::from_kube};

/// The annotation of a Secret that names the acceptor whose token it holds.
const ACCEPTOR_NAME: &str = "meshpact/acceptor";
/// The annotation of a Secret with the UID of that acceptor.
const ACCEPTOR_UID: &str = "meshpact/acceptor-uid";
/// How long a new peering may be missing from a server's list before it counts as lost.
const MAX_SERVER_LAG: Duration = Duration::from_secs(10);

/// Since when the peering of each acceptor has been missing from the servers' list.
pub(super) type MissingSince = HashMap<String, Instant>;

impl Controller {
    pub(super) async fn accept(
        &self,
        resource: &PeeringResource,
        peering: Option<&Peering>,
        missing_since: &mut MissingSince,
    ) -> Result<Condition> {
        let header = &resource.header;
        let wanted = resource.secret.clone()?;
        let version = resource.version.clone()?;
        if peering.is_some() {
            missing_since.remove(&header.name);
        }
        // If the servers have lost the peering, no token for it works.
        let is_lost = peering.is_none()
            && missing_since
                .entry(header.name.clone())
                .or_insert_with(Instant::now)
                .elapsed()
                > MAX_SERVER_LAG;
        if is_lost || !is_recorded(&header.status, version) {
            let secret = self.read_secret(&wanted.name).await?;
            if is_lost || !self.has_issued(header, version, secret.as_ref()).await? {
                self.issue_token(resource, &wanted, version, secret).await?;
                missing_since.remove(&header.name);
            }
            self.patch_status(header, json!({"latestPeeringVersion": version}))
                .await?;
        }
        Ok(
            match peering.filter(|peering| peering.state != PeeringState::Pending) {
                Some(peering) => condition_of(peering),
                None => Condition::synced(
                    "TokenIssued",
                    format!(
                        "waiting for the peer to use the token; for another, raise the annotation {VERSION}"
                    ),
                ),
            },
        )
    }

    async fn has_issued(
        &self,
        header: &Header,
        version: u64,
        secret: Option<&Secret>,
    ) -> Result<bool> {
        let annotation = |name| secret?.annotations().get(name);
        if annotation(ACCEPTOR_UID) == Some(&header.uid)
            && annotation(VERSION) == Some(&version.to_string())
        {
            return Ok(true);
        }
        // The watch may lag behind the status that was last written.
        let latest = self.api_of(header).get(&header.name).await;
        let latest = latest.map_err(|error| from_kube("read the resource", &error))?;
        Ok(is_recorded(&latest.0.data["status"], version))
    }

    async fn issue_token(
        &self,
        resource: &PeeringResource,
        wanted: &SecretRef,
        version: u64,
        existing: Option<Secret>,
    ) -> Result<()> {
        let header = &resource.header;
        if existing
            .as_ref()
            .is_some_and(|it| it.annotations().get(ACCEPTOR_NAME) != Some(&header.name))
        {
            let cause = format_args!(
                "the Secret {} exists, and was not made for this resource; choose another name",
                wanted.name
            );
            return Err(Error::new(ErrorKind::Conflict, cause));
        }
        let mut request = TokenRequest::new(&header.name);
        request.meta = self.peering_meta();
        let token = self.remote.peerings().generate_token(request).await?;
        // The Secret has no owner reference. A copy would keep it, and the other cluster's garbage collector
        // would delete that copy.
        let mut secret = existing.clone().unwrap_or_default();
        secret.metadata.name = Some(wanted.name.clone());
        secret.annotations_mut().extend([
            (ACCEPTOR_NAME.into(), header.name.clone()),
            (ACCEPTOR_UID.into(), header.uid.clone()),
            (VERSION.into(), version.to_string()),
        ]);
        secret.data = Some([(wanted.key.clone(), ByteString(token.expose().into()))].into());
        let params = PostParams::default();
        let written = match existing {
            Some(_) => self.secrets().replace(&wanted.name, &params, &secret).await,
            None => self.secrets().create(&params, &secret).await,
        };
        written
            .map_err(|error| from_kube(format_args!("write the Secret {}", wanted.name), &error))?;
        tracing::info!(
            "put a token for the peer {} in the Secret {}",
            header.name,
            wanted.name
        );
        Ok(())
    }
}

fn is_recorded(status: &Value, version: u64) -> bool {
    status["latestPeeringVersion"]
        .as_u64()
        .is_some_and(|issued| issued >= version)
}
