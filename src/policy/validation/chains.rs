//! Checks that the discovery chains still compile after a write. Only the chains that the write can
//! affect are compiled, so its cost does not grow with the number of chains.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::ProposedConfig;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Namespace, Partition, ServiceKey, ServiceName,
        config::change::ConfigChange,
    },
    policy::chain::{DiscoveryChain, TrafficOrigin},
    runtime::error::{Result, ResultExt, ensure, error},
};

/// The exports before and after the write.
#[derive(Default)]
struct ExportLookups {
    before: ExportedNames,
    after: ExportedNames,
}

/// The lowercased names that each partition exports, collected when they are first needed.
#[derive(Default)]
struct ExportedNames(HashMap<Partition, HashSet<(Namespace, ServiceName)>>);

impl ProposedConfig<'_> {
    /// Recompiles the discovery chains that `changes` can affect.
    ///
    /// An error is attributed to the changed entry for the service whose chain broke. If there is
    /// no such entry, the error is attributed to the first changed router, splitter or resolver, or
    /// else to the first other change that affects routing.
    pub(super) fn check_chains(&self, changes: &[ConfigChange]) -> Result<()> {
        use ConfigKind::{GatewayNetworks, Mesh, ServiceIntentions};
        let keys = changes.iter().map(|change| &change.key);
        let mut keys: Vec<_> = keys
            .filter(|key| !matches!(key.kind(), ServiceIntentions | Mesh | GatewayNetworks))
            .collect();
        keys.sort_by_key(|key| !ConfigKind::DISCOVERY_CHAIN.contains(&key.kind()));
        let Some(&first_key) = keys.first() else {
            return Ok(());
        };
        let services = self.affected_services(&keys);
        let mut exports = ExportLookups::default();
        services.iter().try_for_each(|service| {
            self.check_chain(service, &mut exports).map_err(|error| {
                let is_for_service = |key: &&&ConfigKey| {
                    key.service()
                        .is_some_and(|changed| changed.lowercased() == service.lowercased())
                };
                error.context(keys.iter().find(is_for_service).unwrap_or(&first_key))
            })
        })
    }

    /// Returns the services that have a chain, which a change of the entries at `keys` can affect.
    fn affected_services(&self, keys: &[&ConfigKey]) -> BTreeSet<ServiceKey> {
        let is_for_one_service = |kind| {
            kind == ConfigKind::ServiceDefaults || ConfigKind::DISCOVERY_CHAIN.contains(&kind)
        };
        let changed: Option<Vec<_>> = keys
            .iter()
            .map(|key| key.service().filter(|_| is_for_one_service(key.kind())))
            .collect();
        // An entry that belongs to no one service can affect any chain, even in another partition.
        let Some(changed) = changed else {
            return self.services_with_chains(keys);
        };
        // A service such as `v1.web` can clash with a subset of `web`.
        let clashing = changed
            .iter()
            .filter_map(|service| service.name.as_str().split_once('.')?.1.parse().ok());
        let mut unvisited: Vec<ServiceName> = clashing
            .chain(changed.iter().map(|service| service.name.clone()))
            .collect();
        let mut affected: BTreeSet<_> = changed.into_iter().collect();
        let mut visited = HashSet::new();
        while let Some(name) = unvisited.pop() {
            if visited.insert(name.lowercased()) {
                for service in self
                    .current
                    .mentioning(&name)
                    .filter_map(|entry| entry.key().service())
                {
                    unvisited.push(service.name.clone());
                    affected.insert(service);
                }
            }
        }
        affected.retain(|service| {
            ConfigKind::DISCOVERY_CHAIN
                .into_iter()
                .any(|kind| self.get(&ConfigKey::for_service(kind, service)).is_some())
        });
        affected
    }

    /// Returns every service that has a chain after the entries at `keys` have changed.
    fn services_with_chains(&self, keys: &[&ConfigKey]) -> BTreeSet<ServiceKey> {
        let partitions: BTreeSet<_> = self
            .current
            .partitions()
            .chain(keys.iter().map(|key| &key.partition))
            .collect();
        let entries = partitions.into_iter().flat_map(|partition| {
            ConfigKind::DISCOVERY_CHAIN.map(|kind| self.list(kind, partition))
        });
        entries
            .flatten()
            .filter_map(|entry| entry.key().service())
            .collect()
    }

    /// Checks that the chain of `service` compiles for local callers and, if the service is
    /// exported, for peers.
    fn check_chain(&self, service: &ServiceKey, exports: &mut ExportLookups) -> Result<()> {
        let chain =
            DiscoveryChain::compile(self, service, TrafficOrigin::Local(&service.partition))?;
        self.check_subset_names(service)?;
        if !exports.after.is_exported_by_name(self, service) {
            return Ok(());
        }
        let peer_chain = DiscoveryChain::compile(self, service, TrafficOrigin::Peer);
        let peer_chain = peer_chain
            .context("calls to a service that is exported to a peer cannot be passed on")?;
        // A peer accepts only the SPIFFE IDs that it already expects for the service, both on its
        // open connections and in its imported copy of the service. It would not expect a new
        // target's ID, so a TCP service that is already exported cannot gain a target.
        let config_before = Self {
            current: self.current,
            changed: HashMap::new(),
        };
        if !chain.protocol.is_http_like()
            && exports.before.is_exported_by_name(&config_before, service)
            && let Ok(old_targets) =
                DiscoveryChain::compile(&config_before, service, TrafficOrigin::Peer)
                    .map(|chain| chain.services())
            && let Some(new_target) = peer_chain
                .services()
                .iter()
                .find(|target| *target != service && !old_targets.contains(target))
        {
            return Err(error!(
                Conflict,
                "{service} is exported over tcp, and peers do not expect {new_target} to answer; \
                 unexport it, make this change, and export it again"
            ));
        }
        Ok(())
    }

    /// Fails if a subset of `service` would have the same TLS server name as another configured
    /// service. For example, the subset `v1` of `web` clashes with the service `v1.web`.
    fn check_subset_names(&self, service: &ServiceKey) -> Result<()> {
        let resolver = self.get(&ConfigKey::for_service(
            ConfigKind::ServiceResolver,
            service,
        ));
        let subsets = resolver
            .and_then(ConfigEntry::as_resolver)
            .into_iter()
            .flat_map(|resolver| resolver.subsets.keys());
        for subset in subsets {
            let clashing_service = service.with_name(format!("{subset}.{}", service.name).parse()?);
            let mut kinds = ConfigKind::DISCOVERY_CHAIN
                .into_iter()
                .chain([ConfigKind::ServiceDefaults]);
            ensure!(
                kinds.all(|kind| self
                    .get(&ConfigKey::for_service(kind, &clashing_service))
                    .is_none()),
                Conflict.at("Subsets"),
                "the subset {subset} of {service} and the service {clashing_service} would share \
                 a TLS server name"
            );
        }
        Ok(())
    }
}

impl ExportedNames {
    /// Returns whether `config` exports `service` to a peer or a sameness group by its exact name,
    /// rather than through a wildcard.
    fn is_exported_by_name(&mut self, config: &ProposedConfig<'_>, service: &ServiceKey) -> bool {
        let partition = &service.partition;
        let names = self.0.entry(partition.clone()).or_insert_with(|| {
            let entry = ConfigKey::exports(partition)
                .ok()
                .and_then(|key| config.get(&key));
            let items = entry
                .and_then(ConfigEntry::as_exports)
                .into_iter()
                .flat_map(|body| &body.services);
            items
                .filter(|item| {
                    item.consumers
                        .iter()
                        .any(|consumer| consumer.partition.is_none())
                })
                .filter_map(|item| {
                    Some((
                        item.namespace.exact()?.clone(),
                        item.name.exact()?.lowercased(),
                    ))
                })
                .collect()
        });
        names.contains(&(service.namespace.clone(), service.name.lowercased()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::policy::config_index::{ConfigIndex, record_key};

    fn random_change(random: &mut fastrand::Rng) -> Option<ConfigChange> {
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let names = ["a", "b", "B", "c", "d", "v1.a"];
        let target = json!({"Service": pick(&names), "Partition": pick(&["default", "other"])});
        let (kind, mut entry) = match pick(&[
            "defaults", "defaults", "route", "split", "redirect", "failover", "subset",
        ]) {
            "defaults" => (
                "service-defaults",
                json!({"Protocol": pick(&["http", "http", "tcp"])}),
            ),
            "route" => (
                "service-router",
                json!({"Routes": [{"Destination": target}]}),
            ),
            "split" => (
                "service-splitter",
                json!({"Splits": [{"Weight": 100, "Service": pick(&names)}]}),
            ),
            "redirect" => ("service-resolver", json!({"Redirect": target})),
            "failover" => (
                "service-resolver",
                json!({"Failover": {"*": {"Targets": [target]}}}),
            ),
            _ => ("service-resolver", json!({"Subsets": {"v1": {}}})),
        };
        entry["Kind"] = kind.into();
        entry["Name"] = pick(&names).into();
        entry["Partition"] = pick(&["default", "default", "other"]).into();
        let mut change = ConfigChange::put(ConfigEntry::from_json(entry.to_string()).ok()?);
        change.entry = change.entry.filter(|_| random.u8(..4) > 0);
        Some(change)
    }

    #[test]
    fn checking_the_affected_chains_gives_the_same_verdict_as_checking_all() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut current = ConfigIndex::default();
        let mut refused = 0;
        for _ in 0..5000 {
            let Some(change) = random_change(&mut random) else {
                continue;
            };
            let proposal = ProposedConfig {
                current: &current,
                changed: [(&change.key, change.entry.as_ref())].into(),
            };
            let all = proposal.services_with_chains(&[&change.key]);
            let is_valid = all.iter().all(|service| {
                proposal
                    .check_chain(service, &mut ExportLookups::default())
                    .is_ok()
            });
            let verdict = proposal.check_chains(std::slice::from_ref(&change));
            assert_eq!(verdict.is_ok(), is_valid, "{}: {verdict:?}", change.key);
            if is_valid {
                current.set(record_key(&change.key).into(), change.entry);
            } else {
                refused += 1;
            }
        }
        assert!((500..4000).contains(&refused), "{refused}");
    }

    #[test]
    fn a_change_affects_only_the_chains_that_lead_to_its_service() {
        let redirect = |(from, to)| {
            let entry =
                json!({"Kind": "service-resolver", "Name": from, "Redirect": {"Service": to}});
            ConfigEntry::from_json(entry.to_string()).unwrap()
        };
        let current = [("a", "b"), ("b", "c"), ("c", "d"), ("x", "y")]
            .map(redirect)
            .into_iter()
            .collect();
        let proposal = ProposedConfig {
            current: &current,
            changed: HashMap::new(),
        };
        let affected = proposal.affected_services(&[redirect(("b", "c")).key()]);
        let names: Vec<_> = affected
            .iter()
            .map(|service| service.name.as_str())
            .collect();
        assert_eq!(names, ["a", "b"]);
    }
}
