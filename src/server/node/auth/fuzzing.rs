//! The fuzzing entry point for ACL policies.

use std::sync::Arc;

use super::{
    authorizer::Authorizer,
    grants::Grants,
    rules,
    rules::{Level, Resource},
};
use crate::model::Partition;

/// Parses `text` as a policy of a non-default partition. Asserts that write access implies read
/// access, and that the policy grants nothing in another partition.
pub fn acl_rules(text: &str) {
    let Ok(partition) = "retail".parse() else {
        return;
    };
    let other_partition = Partition::default();
    let Ok(rules) = rules::parse(text, &partition) else {
        return;
    };
    let authorizer = Authorizer::of(Arc::new(Grants::new(&partition, rules)));
    for resource in [
        Resource::Acl,
        Resource::Key,
        Resource::Mesh,
        Resource::Node,
        Resource::Service,
    ] {
        let object = |partition| resource.of(partition).within("default").named("web");
        assert!(
            !authorizer.allow(Level::Write, object(&partition))
                || authorizer.allow(Level::Read, object(&partition))
        );
        assert!(
            !authorizer.allow(Level::Read, object(&other_partition))
                && !authorizer.allows_any(Level::Read, resource.of(&other_partition))
        );
    }
}
