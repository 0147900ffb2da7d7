//! An object of any kind that can always be parsed.
//!
//! The API server stores a custom resource that nests far deeper than `serde_json` reads. One such resource, in
//! any namespace, would make every list of its kind fail, and so keep all new policy out.

use std::{borrow::Cow, collections::BTreeMap};

use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Value, value::RawValue};

/// No valid config entry nests this deep, so one that is cut off here is still refused.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Object(pub(crate) DynamicObject);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        let object = serde_json::from_str(raw.get())
            .or_else(|_| serde_json::from_value(cut_off(&raw, MAX_DEPTH)));
        object.map(Self).map_err(D::Error::custom)
    }
}

/// Parses `raw`, with null in place of whatever lies deeper than `depth`.
fn cut_off(raw: &RawValue, depth: usize) -> Value {
    let Some(depth) = depth.checked_sub(1) else {
        return Value::Null;
    };
    if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(raw.get()) {
        fields
            .into_iter()
            .map(|(key, value)| (key, cut_off(value, depth)))
            .collect()
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(raw.get()) {
        items.into_iter().map(|item| cut_off(item, depth)).collect()
    } else {
        serde_json::from_str(raw.get()).unwrap_or_default()
    }
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(api: &ApiResource) -> Cow<'_, str> {
        DynamicObject::kind(api)
    }

    fn group(api: &ApiResource) -> Cow<'_, str> {
        DynamicObject::group(api)
    }

    fn version(api: &ApiResource) -> Cow<'_, str> {
        DynamicObject::version(api)
    }

    fn plural(api: &ApiResource) -> Cow<'_, str> {
        DynamicObject::plural(api)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0.metadata
    }
}
