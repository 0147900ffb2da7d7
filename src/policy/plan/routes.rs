//! Where each service's calls go.

use std::collections::BTreeSet;

use super::{Effect, PlanInputs, Sign};
use crate::{
    model::{ConfigKey, ConfigKind, ServiceKey},
    policy::{
        chain::{ChainSplit, Destination, DiscoveryChain, TrafficOrigin},
        config_snapshot::{ConfigReader, ConfigSnapshot},
    },
};

pub(super) fn effects(rules: [&ConfigSnapshot; 2], place: &PlanInputs) -> Vec<Effect> {
    let keys = rules
        .iter()
        .flat_map(|rules| rules.entries())
        .map(|entry| entry.key());
    let routed = keys
        .filter(|key| key.partition == place.partition && ConfigKind::CHAIN.contains(&key.kind()));
    let registered = place
        .services
        .iter()
        .filter(|service| service.name != "consul")
        .cloned();
    let services: BTreeSet<_> = routed
        .filter_map(|key| key.service())
        .chain(registered)
        .collect();
    let effect = |service: &ServiceKey| {
        let [old, new] = rules.map(|rules| {
            DiscoveryChain::compile(rules, service, TrafficOrigin::From(&place.partition))
                .ok()
                .map(describe)
        });
        let text = new.filter(|new| old.as_ref() != Some(new))?;
        Some(
            Effect::new(
                "route",
                Sign::Change,
                format!("calls to {service} go as {text}"),
            )
            .about("Service", service),
        )
    };
    services
        .iter()
        .flat_map(|service| [effect(service), lost_failover(rules, service)])
        .flatten()
        .collect()
}

/// A group's `DefaultForFailover` ends with a service's first resolver, whatever that is about.
fn lost_failover(rules: [&ConfigSnapshot; 2], service: &ServiceKey) -> Option<Effect> {
    let key = ConfigKey::for_service(ConfigKind::ServiceResolver, service);
    (rules[0].entry(&key).is_none() && rules[1].entry(&key).is_some()).then_some(())?;
    let group = rules[1].default_group(&service.partition)?;
    let [old, new] = rules.map(|rules| {
        DiscoveryChain::compile(rules, service, TrafficOrigin::From(&service.partition))
            .ok()
            .map(|chain| chain.services())
    });
    // A redirect to another service is meant to leave all of this one's behind.
    let (old, new) = (old?, new.filter(|new| new.contains(service))?);
    let lost = old
        .iter()
        .filter(|end| end.name == service.name && !new.contains(end));
    let lost = lost
        .map(ToString::to_string)
        .reduce(|list, next| format!("{list}, {next}"))?;
    let text = format!(
        "calls to {service} no longer fail over to {lost}: the DefaultForFailover of {} is only for services without a resolver, so give this one a Failover",
        group.key()
    );
    Some(Effect::warning(text).about("Service", service))
}

fn describe(DiscoveryChain { protocol, routes }: DiscoveryChain) -> String {
    let (last, mut text) = (routes.len().saturating_sub(1), format!("{protocol} "));
    for (index, (_, legs)) in routes.iter().enumerate() {
        text += &match index {
            _ if last == 0 => String::new(),
            _ if index == last => "otherwise ".into(),
            _ => format!("by Routes[{index}] "),
        };
        text += &legs
            .iter()
            .map(describe_leg)
            .collect::<Vec<_>>()
            .join(" and ");
        text += if index == last { "" } else { "; " };
    }
    text
}

fn describe_leg(ChainSplit { share, targets, .. }: &ChainSplit) -> String {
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
