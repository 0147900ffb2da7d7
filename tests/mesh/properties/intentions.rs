//! Compares compiled intentions with a naive evaluator of the rules in `docs/policy.md`.

use meshpact::{
    model::{Action, Scope, ServiceKey},
    parts::Policy,
};
use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::select,
};
use serde_json::{Value, json};

use crate::support::entry_from_json;

/// A service's namespace and name. Either may be the wildcard `*`.
type Name = (&'static str, &'static str);

/// Where a caller is: in a partition, in a peer, or in any member of the sameness group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Partition(&'static str),
    Peer(&'static str),
    Group,
}

#[derive(Clone, Debug)]
enum Effect {
    Action(bool),
    Permissions(Vec<Permission>),
}

#[derive(Clone, Debug)]
struct Permission {
    allows: bool,
    prefix: &'static str,
    method: Option<&'static str>,
    /// The value that the `x-a` header must have, and whether the match is inverted.
    header: Option<(&'static str, bool)>,
}

#[derive(Clone, Debug)]
struct Call {
    origin: Origin,
    caller: Name,
    destination: Name,
    /// The method, the path and the value of the `x-a` header, or `None` for a TCP connection.
    request: Option<(&'static str, &'static str, Option<&'static str>)>,
}

/// Maps each destination to its sources, and each source to its effect.
type Intentions =
    std::collections::BTreeMap<Name, std::collections::BTreeMap<(Origin, Name), Effect>>;

const SERVICES: &[Name] = &[("default", "api"), ("default", "web"), ("team", "api")];
const WILDCARDS: &[Name] = &[("default", "*"), ("team", "*"), ("*", "*")];
const ORIGINS: &[Origin] = &[
    Origin::Partition("default"),
    Origin::Partition("west"),
    Origin::Peer("west"),
    Origin::Peer("north"),
];
const GROUP_MEMBERS: &[Origin] = &[Origin::Partition("west"), Origin::Peer("north")];
const PATHS: &[&str] = &["/", "/a", "/a/b", "/b"];
const METHODS: &[&str] = &["GET", "PUT"];
const HEADER_VALUES: &[&str] = &["x", "y"];

fn intentions() -> impl Strategy<Value = Intentions> {
    let name = || select([SERVICES, WILDCARDS].concat());
    let permission = (
        any::<bool>(),
        select(PATHS),
        option::of(select(METHODS)),
        option::of((select(HEADER_VALUES), any::<bool>())),
    )
        .prop_map(|(allows, prefix, method, header)| Permission {
            allows,
            prefix,
            method,
            header,
        });
    let effect = prop_oneof![
        any::<bool>().prop_map(Effect::Action),
        vec(permission, 1..4).prop_map(Effect::Permissions)
    ];
    let sources = btree_map(
        (select([ORIGINS, &[Origin::Group]].concat()), name()),
        effect,
        1..10,
    );
    btree_map(name(), sources, 0..5).prop_map(|mut intentions| {
        // A wildcard destination has no protocol, so it cannot have permissions.
        for effect in intentions
            .iter_mut()
            .filter(|((_, name), _)| *name == "*")
            .flat_map(|(_, sources)| sources.values_mut())
        {
            if let Effect::Permissions(permissions) = effect {
                *effect = Effect::Action(permissions[0].allows);
            }
        }
        intentions
    })
}

fn call() -> impl Strategy<Value = Call> {
    let request = option::weighted(
        0.8,
        (
            select(METHODS),
            select(PATHS),
            option::of(select(HEADER_VALUES)),
        ),
    );
    (select(ORIGINS), select(SERVICES), select(SERVICES), request).prop_map(
        |(origin, caller, destination, request)| Call {
            origin,
            caller,
            destination,
            request,
        },
    )
}

/// Returns whether `call` is allowed, by trying every intention and taking the most exact match.
fn reference_decision(intentions: &Intentions, default: bool, call: &Call) -> bool {
    let covers = |(namespace_pattern, name_pattern): Name, (namespace, name): Name| {
        [namespace, "*"].contains(&namespace_pattern) && [name, "*"].contains(&name_pattern)
    };
    let exactness = |(namespace, name): Name| u8::from(namespace != "*") + u8::from(name != "*");
    let mut covering = Vec::new();
    for (destination, sources) in intentions {
        for ((origin, source), effect) in sources {
            let is_member = *origin == Origin::Group && GROUP_MEMBERS.contains(&call.origin);
            if covers(*destination, call.destination)
                && covers(*source, call.caller)
                && (*origin == call.origin || is_member)
            {
                covering.push((
                    (exactness(*destination), exactness(*source), !is_member),
                    effect,
                ));
            }
        }
    }
    let winner = covering
        .into_iter()
        .max_by_key(|(rank, _)| *rank)
        .map(|(_, effect)| effect);
    match (winner, call.request) {
        (None, _) => default,
        (Some(Effect::Action(allows)), _) => *allows,
        (Some(Effect::Permissions(_)), None) => false,
        (Some(Effect::Permissions(permissions)), Some((method, path, header))) => {
            let matches = |permission: &&Permission| {
                path.starts_with(permission.prefix)
                    && permission.method.is_none_or(|expected| expected == method)
                    && permission.header.is_none_or(|(expected, inverted)| {
                        header.is_some_and(|sent| (sent == expected) != inverted)
                    })
            };
            permissions
                .iter()
                .find(matches)
                .map_or(default, |permission| permission.allows)
        }
    }
}

fn action(allows: bool) -> Action {
    if allows { Action::Allow } else { Action::Deny }
}

impl Origin {
    fn to_json(self) -> Value {
        match self {
            Self::Partition(name) => json!({"Partition": name}),
            Self::Peer(name) => json!({"Peer": name}),
            Self::Group => json!({"SamenessGroup": "group"}),
        }
    }

    fn service(self, (namespace, name): Name) -> ServiceKey {
        let scope = match self {
            Self::Partition(name) => Scope::new(name.parse().unwrap(), None),
            Self::Peer(name) => Scope::new(Default::default(), Some(name.parse().unwrap())),
            Self::Group => unreachable!(),
        };
        scope.service(namespace.parse().unwrap(), name.parse().unwrap())
    }
}

fn source_json(((origin, (namespace, name)), effect): (&(Origin, Name), &Effect)) -> Value {
    let permission = |permission: &Permission| {
        let header = permission
            .header
            .map(|(value, invert)| json!([{"Name": "x-a", "Exact": value, "Invert": invert}]));
        json!({
            "Action": action(permission.allows),
            "HTTP": {
                "PathPrefix": permission.prefix,
                "Methods": permission.method.map(|method| [method]),
                "Header": header,
            },
        })
    };
    let mut source = origin.to_json();
    source["Namespace"] = json!(namespace);
    source["Name"] = json!(name);
    match effect {
        Effect::Action(allows) => source["Action"] = json!(action(*allows)),
        Effect::Permissions(permissions) => {
            source["Permissions"] = permissions.iter().map(permission).collect()
        }
    }
    source
}

fn entries_json(intentions: &Intentions) -> Vec<Value> {
    let entries = intentions.iter().map(|((namespace, name), sources)| {
        let sources = Value::from_iter(sources.iter().map(source_json));
        json!({
            "Kind": "service-intentions",
            "Namespace": namespace,
            "Name": name,
            "Sources": sources,
        })
    });
    let members = Value::from_iter(GROUP_MEMBERS.iter().map(|origin| origin.to_json()));
    entries
        .chain([json!({"Kind": "sameness-group", "Name": "group", "Members": members})])
        .collect()
}

proptest! {
    #![proptest_config(super::config_with_cases(400))]

    #[test]
    fn compiled_intentions_agree_with_the_reference_evaluator(
        intentions in intentions(),
        default: bool,
        calls in vec(call(), 40),
    ) {
        let entries: Vec<_> = entries_json(&intentions).into_iter().map(entry_from_json).collect();
        for call in calls {
            let destination = ORIGINS[0].service(call.destination);
            let policy = Policy::new(&destination, action(default), &entries);
            let caller = call.origin.service(call.caller);
            let decision = match call.request {
                None => policy.decide(&caller),
                Some((method, path, header)) => {
                    let mut request = http::Request::builder().method(method).uri(path);
                    if let Some(value) = header {
                        request = request.header("x-a", value);
                    }
                    policy.decide_request(&caller, &mut request.body(()).unwrap()).unwrap()
                }
            };
            let expected = reference_decision(&intentions, default, &call);
            prop_assert_eq!(decision.is_allowed(), expected, "{:?} is {}", call, decision);
        }
    }
}
