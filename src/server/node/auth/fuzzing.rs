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
    let authorizer = Authorizer::from_grants(Arc::new(Grants::new(&partition, rules)));
    for resource in [
        Resource::Acl,
        Resource::Key,
        Resource::Mesh,
        Resource::Node,
        Resource::Service,
    ] {
        let object = |partition| {
            resource
                .in_partition(partition)
                .in_namespace("default")
                .named("web")
        };
        assert!(
            !authorizer.allows(Level::Write, object(&partition))
                || authorizer.allows(Level::Read, object(&partition))
        );
        assert!(
            !authorizer.allows(Level::Read, object(&other_partition))
                && !authorizer.allows_any(Level::Read, resource.in_partition(&other_partition))
        );
    }
}
