//! Policies, for the fuzzer.

use std::sync::Arc;

use super::{
    authorizer::Authorizer,
    grants::Grants,
    rules,
    rules::{Level, Resource},
};
use crate::model::Partition;

/// No policy of a partition grants anything in another.
pub fn acl_rules(text: &str) {
    let (Ok(home), other) = ("retail".parse(), Partition::default()) else {
        return;
    };
    let Ok(rules) = rules::parse(text, &home) else {
        return;
    };
    let rights = Authorizer::of(Arc::new(Grants::new(&home, rules)));
    for resource in [
        Resource::Acl,
        Resource::Key,
        Resource::Mesh,
        Resource::Node,
        Resource::Service,
    ] {
        let object = |partition| resource.of(partition).within("default").named("web");
        assert!(
            !rights.allow(Level::Write, object(&home)) || rights.allow(Level::Read, object(&home))
        );
        assert!(
            !rights.allow(Level::Read, object(&other))
                && !rights.allow_some(Level::Read, resource.of(&other))
        );
    }
}
