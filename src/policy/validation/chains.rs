//! Checks that the discovery chains still compile after a write. Only the chains that the write can
//! affect are compiled, so its cost does not grow with the number of chains.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::ProposedConfig;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey, ServiceName,
        config::change::ConfigChange,
    },
    policy::{
        chain::{DiscoveryChain, TrafficOrigin},
        config_index::exported_by_name,
        config_snapshot::is_default_failover_group,
    },
    runtime::error::{Result, ResultExt, ensure, error},
};

/// The lowercased services that each partition exports by name, if the write changes its exports.
type ChangedExports = HashMap<Partition, HashSet<ServiceKey>>;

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
        let exports_keys = keys
            .iter()
            .filter(|key| key.kind() == ConfigKind::ExportedServices);
        let exports: ChangedExports = exports_keys
            .map(|key| {
                let exported = self.get(key).map(exported_by_name).unwrap_or_default();
                (key.partition.clone(), exported)
            })
            .collect();
        let services = self.affected_services(&keys, &exports);
        services.iter().try_for_each(|service| {
            self.check_chain(service, &exports).map_err(|error| {
                let is_for_service = |key: &&&ConfigKey| {
                    key.service()
                        .is_some_and(|changed| changed.lowercased() == service.lowercased())
                };
                error.context(keys.iter().find(is_for_service).unwrap_or(&first_key))
            })
        })
    }

    /// Returns the services that have a chain, which a change of the entries at `keys` can affect.
    fn affected_services(
        &self,
        keys: &[&ConfigKey],
        exports: &ChangedExports,
    ) -> BTreeSet<ServiceKey> {
        let newly_exported = exports.values().flatten();
        let newly_exported = newly_exported.filter(|it| !self.current.is_exported_by_name(it));
        // An error should spell the service's name as its own entries do.
        let mut changed: Vec<_> = newly_exported
            .filter_map(|it| self.chain_owner(it))
            .collect();
        for key in keys {
            let versions = [self.get(key), self.current.get(key)];
            // The default group for failover can affect any chain, even in another partition.
            if versions
                .into_iter()
                .flatten()
                .any(is_default_failover_group)
            {
                return self.services_with_chains(keys);
            }
            match key.kind() {
                ConfigKind::ProxyDefaults if self.changes_default_protocol(&key.partition) => {
                    let entries = self.current.relying_on_default_protocol(&key.partition);
                    changed.extend(entries.filter_map(|entry| entry.key().service()));
                }
                ConfigKind::SamenessGroup => {
                    let users = self.current.using_group(key);
                    let resolvers = users.filter(|entry| entry.as_resolver().is_some());
                    changed.extend(resolvers.filter_map(|entry| entry.key().service()));
                }
                ConfigKind::ProxyDefaults | ConfigKind::ExportedServices => {}
                _ => changed.extend(key.service()),
            }
        }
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
        affected.retain(|service| self.chain_owner(service).is_some());
        affected
    }

    /// Returns `service` as its router, splitter or resolver spells it, or `None` if it has none.
    fn chain_owner(&self, service: &ServiceKey) -> Option<ServiceKey> {
        ConfigKind::DISCOVERY_CHAIN.into_iter().find_map(|kind| {
            self.get(&ConfigKey::for_service(kind, service))?
                .key()
                .service()
        })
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
    fn check_chain(&self, service: &ServiceKey, exports: &ChangedExports) -> Result<()> {
        let chain =
            DiscoveryChain::compile(self, service, TrafficOrigin::Local(&service.partition))?;
        self.check_subset_names(service)?;
        let was_exported = self.current.is_exported_by_name(service);
        let changed_exports = exports.get(&service.partition);
        if !changed_exports.map_or(was_exported, |names| names.contains(&service.lowercased())) {
            return Ok(());
        }
        let peer_chain = DiscoveryChain::compile(self, service, TrafficOrigin::Peer);
        let peer_chain = peer_chain
            .context("calls to a service that is exported to a peer cannot be passed on")?;
        // A peer accepts only the SPIFFE IDs that it already expects for the service, both on its
        // open connections and in its imported copy of the service. It would not expect a new
        // target's ID, so a TCP service that is already exported cannot gain a target.
        if !chain.protocol.is_http_like()
            && was_exported
            && let Ok(old_targets) =
                DiscoveryChain::compile(&self.before(), service, TrafficOrigin::Peer)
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
            "defaults", "defaults", "global", "route", "split", "redirect", "failover", "subset",
        ]) {
            "defaults" => (
                "service-defaults",
                json!({"Protocol": pick(&["http", "http", "tcp"])}),
            ),
            "global" => (
                "proxy-defaults",
                json!({"Config": {"protocol": pick(&["http", "tcp"])}}),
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
        entry["Name"] = match kind {
            "proxy-defaults" => "global".into(),
            _ => pick(&names).into(),
        };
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
                    .check_chain(service, &ChangedExports::default())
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
    fn a_new_default_protocol_affects_only_the_chains_that_rely_on_it() {
        let entry = |entry: serde_json::Value| ConfigEntry::from_json(entry.to_string()).unwrap();
        let current = [
            json!({"Kind": "service-resolver", "Name": "own"}),
            json!({"Kind": "service-defaults", "Name": "own", "Protocol": "tcp"}),
            json!({"Kind": "service-resolver", "Name": "mixed", "Redirect": {"Service": "plain"}}),
            json!({"Kind": "service-defaults", "Name": "mixed", "Protocol": "tcp"}),
            json!({"Kind": "service-resolver", "Name": "inherits"}),
        ];
        let defaults = entry(
            json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}}),
        );
        let proposal = ProposedConfig {
            current: &current.map(entry).into_iter().collect(),
            changed: [(defaults.key(), Some(&defaults))].into(),
        };
        let affected = proposal.affected_services(&[defaults.key()], &ChangedExports::new());
        let names = affected.iter().map(|service| service.name.as_str());
        assert_eq!(Vec::from_iter(names), ["inherits", "mixed"]);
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
        let affected =
            proposal.affected_services(&[redirect(("b", "c")).key()], &ChangedExports::new());
        let names: Vec<_> = affected
            .iter()
            .map(|service| service.name.as_str())
            .collect();
        assert_eq!(names, ["a", "b"]);
    }
}
