//! Predicts how a config change alters each service's discovery chain.

use std::collections::BTreeSet;

use super::{Effect, EffectSign, PlanInputs};
use crate::{
    model::{ConfigKey, ConfigKind, ServiceKey},
    policy::{
        chain::{ChainSplit, Destination, DiscoveryChain, TrafficOrigin},
        config_snapshot::{ConfigReader, ConfigSnapshot},
    },
};

/// Returns an effect for each service whose routing changes, and a warning for each service that
/// loses the failover targets that a sameness group's `DefaultForFailover` gave it. `configs` holds
/// the config before the change, and then the config after it.
pub(super) fn effects(configs: [&ConfigSnapshot; 2], inputs: &PlanInputs) -> Vec<Effect> {
    let keys = configs
        .iter()
        .flat_map(|config| config.entries())
        .map(|entry| entry.key());
    let chain_keys = keys.filter(|key| {
        key.partition == inputs.partition && ConfigKind::DISCOVERY_CHAIN.contains(&key.kind())
    });
    // `consul` is the service under which the servers appear in the catalog.
    let registered = inputs
        .services
        .iter()
        .filter(|service| service.name != "consul")
        .cloned();
    let services: BTreeSet<_> = chain_keys
        .filter_map(|key| key.service())
        .chain(registered)
        .collect();
    let route_effect = |service: &ServiceKey| {
        let [old, new] = configs.map(|config| {
            DiscoveryChain::compile(config, service, TrafficOrigin::Local(&inputs.partition))
                .ok()
                .map(describe_chain)
        });
        let text = new.filter(|new| old.as_ref() != Some(new))?;
        Some(
            Effect::new(
                "route",
                EffectSign::Change,
                format!("calls to {service} go as {text}"),
            )
            .with_subject("Service", service),
        )
    };
    services
        .iter()
        .flat_map(|service| {
            [
                route_effect(service),
                lost_failover_warning(configs, service),
            ]
        })
        .flatten()
        .collect()
}

/// Returns a warning if `service` loses failover targets because it gets its first resolver.
///
/// A sameness group's `DefaultForFailover` applies only to services without a resolver. Adding any
/// resolver turns it off, even a resolver that says nothing about failover.
fn lost_failover_warning(configs: [&ConfigSnapshot; 2], service: &ServiceKey) -> Option<Effect> {
    let key = ConfigKey::for_service(ConfigKind::ServiceResolver, service);
    let [before, after] = configs;
    let gains_resolver = before.entry(&key).is_none() && after.entry(&key).is_some();
    if !gains_resolver {
        return None;
    }
    let group = after.default_failover_group(&service.partition)?;
    let [old, new] = configs.map(|config| {
        DiscoveryChain::compile(config, service, TrafficOrigin::Local(&service.partition))
            .ok()
            .map(|chain| chain.services())
    });
    // Don't warn if the resolver redirects to another service, because dropping all of this
    // service's targets is then intended.
    let new = new.filter(|new| new.contains(service))?;
    let old = old?;
    let lost = old
        .iter()
        .filter(|target| target.name == service.name && !new.contains(target));
    let lost = lost
        .map(ToString::to_string)
        .reduce(|list, next| format!("{list}, {next}"))?;
    let text = format!(
        "calls to {service} no longer fail over to {lost}: the DefaultForFailover of {} applies \
         only to services without a resolver, so add a Failover to this resolver",
        group.key()
    );
    Some(Effect::warning(text).with_subject("Service", service))
}

/// Describes a chain in one line, such as `http by Routes[0] to admin; otherwise to api`.
fn describe_chain(DiscoveryChain { protocol, routes }: DiscoveryChain) -> String {
    let last = routes.len().saturating_sub(1);
    let mut text = format!("{protocol} ");
    for (index, (_, splits)) in routes.iter().enumerate() {
        text += &match index {
            _ if last == 0 => String::new(),
            _ if index == last => "otherwise ".into(),
            _ => format!("by Routes[{index}] "),
        };
        text += &splits
            .iter()
            .map(describe_split)
            .collect::<Vec<_>>()
            .join(" and ");
        text += if index == last { "" } else { "; " };
    }
    text
}

/// Describes a split, such as `90% to api, failing over to api@west`.
fn describe_split(ChainSplit { share, targets, .. }: &ChainSplit) -> String {
    let name = |Destination { service, subset }: &Destination| match subset {
        Some((subset, _)) => format!("{service} (subset {subset})"),
        None => service.to_string(),
    };
    let share = if *share < 1.0 {
        format!("{}% ", (share * 1e6).round() / 1e4)
    } else {
        String::new()
    };
    format!(
        "{share}to {}",
        targets
            .iter()
            .map(name)
            .collect::<Vec<_>>()
            .join(", failing over to ")
    )
}
