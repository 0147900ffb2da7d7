//! Implements [`Peerings`], [`PeeringWriter`] and [`PeeringStreamRoutes`] over the peering
//! endpoints.

use std::time::Duration;

use http::Method;

use super::{RemoteBackend, feed::decode, request::ApiRequest, response::ApiResponse};
use crate::{
    consul_api::json,
    feed::topic::Topic,
    model::{Partition, PeerName, Period, peering::status::Peering},
    parts::{
        peering_streams::{PeeringStreamRoutes, StreamRoute},
        peering_token::Token,
        peerings::{EstablishRequest, PeeringWriter, Peerings, TokenRequest},
    },
    runtime::{
        BoxFuture,
        error::{ErrorKind, Result, ensure, error},
        secret::Secret,
        watch::Watch,
    },
    tls::bundle::{PeerBundle, TrustBundle},
};

/// How often the list of peerings is requested again if there is no feed. A change in the state of a
/// peering stream does not wake a blocking query.
const STATUS_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

impl Peerings for RemoteBackend {
    fn list(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        Box::pin(async move {
            let topic = Topic::Peerings(partition.clone());
            if let Some(watch) = self.follow(topic, decode::peerings()).await? {
                return Ok(watch);
            }
            if !self.0.is_meshpact {
                self.require_peering_read(&partition).await?;
            }
            let request = ApiRequest::get("/v1/peerings").partition(&partition);
            let parse = async |response: ApiResponse| {
                if response.lacks_peering() {
                    return Ok(Vec::new());
                }
                read_list(response)
            };
            self.watch_with_wait(request, STATUS_REFRESH_INTERVAL, parse)
                .await
        })
    }

    fn bundles(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        if !self.0.is_meshpact {
            return Box::pin(self.consul_bundles(partition));
        }
        let to_peer_bundle = |item: json::Bundle| {
            let bundle = TrustBundle::from_pem(item.trust_domain, &item.roots)?
                .with_id_mapping(item.id_mapping);
            Ok(PeerBundle {
                peer: item.peer_name,
                bundle,
                exported_partition: item.exported_partition,
                over_loopback: item.over_loopback,
            })
        };
        Box::pin(async move {
            let decode = decode::list(move |item| to_peer_bundle(item.decode()?));
            if let Some(watch) = self
                .follow(Topic::Bundles(partition.clone()), decode)
                .await?
            {
                return Ok(watch);
            }
            let request = ApiRequest::get("/v1/meshpact/bundles").partition(&partition);
            let parse = move |response: ApiResponse| {
                let bundles = response.read::<Vec<_>>()?;
                bundles.into_iter().map(to_peer_bundle).collect()
            };
            self.watch(request.for_access_control(), parse).await
        })
    }

    fn writer(&self) -> Option<&dyn PeeringWriter> {
        Some(self)
    }
}

/// Reads the response of `/v1/peerings`. A peering that cannot be read does not hide the others.
pub(super) fn read_list(response: ApiResponse) -> Result<Vec<Peering>> {
    let document = response.document()?;
    Ok(document
        .items()
        .iter()
        .filter_map(json::read_or_skip)
        .collect())
}

impl PeeringStreamRoutes for RemoteBackend {
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>> {
        Box::pin(async move {
            let topic = Topic::StreamRoutes(partition.clone());
            if let Some(watch) = self.follow(topic, decode::whole).await? {
                return Ok(watch);
            }
            let request = ApiRequest::get("/v1/meshpact/streams").partition(&partition);
            self.watch(request, ApiResponse::read).await
        })
    }
}

impl PeeringWriter for RemoteBackend {
    fn generate_token(
        &self,
        partition: Partition,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Token>> {
        Box::pin(async move {
            let TokenRequest {
                peer,
                external_addresses,
                expires_in,
                meta,
            } = request;
            ensure!(
                self.0.is_meshpact || expires_in.is_none(),
                Unsupported,
                "Consul's tokens cannot be given an expiry"
            );
            let body = json::TokenRequestJson {
                peer_name: peer,
                partition,
                meta,
                server_external_addresses: external_addresses,
                expires_in: expires_in.map(Period),
            };
            self.peering_write(ApiRequest::new(Method::POST, "/v1/peering/token").json(&body)?)
                .await?
                .parse()
        })
    }

    fn establish(
        &self,
        partition: Partition,
        EstablishRequest { peer, token, meta }: EstablishRequest,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let body = json::EstablishRequestJson {
                peer_name: peer,
                peering_token: Secret::new(token.expose().into()),
                partition,
                meta,
            };
            self.peering_write(ApiRequest::new(Method::POST, "/v1/peering/establish").json(&body)?)
                .await
                .map(drop)
        })
    }

    fn delete(&self, partition: Partition, peer: PeerName) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            self.peering_write(
                ApiRequest::new(Method::DELETE, "/v1/peering")
                    .segment(peer.as_str())
                    .partition(&partition),
            )
            .await
            .map(drop)
        })
    }
}

impl RemoteBackend {
    /// Sends a write to a peering endpoint, and returns the body of the response. A 404 means that
    /// the server does not support peering.
    async fn peering_write(&self, request: ApiRequest) -> Result<String> {
        match self.write(request).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(error!(
                Unsupported,
                "this server does not support peering, which needs Consul 1.14 or later"
            )),
            response => Ok(response?.text().into()),
        }
    }
}
