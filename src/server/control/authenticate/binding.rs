//! Applies a binding rule to the claims of a login.
//!
//! Whoever logs in often chooses their own claims, as by naming a service account. So two different
//! sets of claims must never fill a rule's name to the same text. Claims are therefore not
//! lowercased or cleaned up, and a claim may not hold the character that separates it from the next.

use super::{ClaimNames, Claims, refusal};
use crate::{
    consul_api::login::BindingRule,
    model::{ServiceName, filter::Filter},
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
    server::node::auth::rules::split_service_identity,
};

const MAX_NAME_BYTES: usize = 256;

/// What a rule grants to one login.
pub(crate) enum Binding {
    Service(String),
    Node(String),
    Role(String),
}

/// A [`BindingRule`] that has been validated against the claims of its auth method.
pub(crate) struct CompiledRule {
    selector: Option<Filter>,
    name: NameTemplate,
    bind: fn(String) -> Binding,
}

/// A name with placeholders, such as `k8s-${serviceaccount.name}`.
pub(super) struct NameTemplate {
    prefix: String,
    /// The name of each claim, and the text that follows it.
    parts: Vec<(String, String)>,
}

impl CompiledRule {
    pub(crate) fn new(rule: &BindingRule, names: &ClaimNames) -> Result<Self> {
        let bind = match rule.bind_type.as_str() {
            "service" => Binding::Service,
            "node" => Binding::Node,
            "role" => Binding::Role,
            _ => return Err(error!(Invalid, "must be service, node or role").at("BindType")),
        };
        let max_slashes = usize::from(rule.bind_type == "service");
        ensure!(
            rule.bind_name.matches('/').count() <= max_slashes,
            Invalid.at("BindName"),
            "may have a / only between a service's namespace and its name"
        );
        let selector = Some(rule.selector.trim()).filter(|text| !text.is_empty());
        let selector = selector.map(|text| Filter::over_fields(text, &names.texts, &names.lists));
        Ok(Self {
            selector: selector.transpose().at("Selector")?,
            name: NameTemplate::parse(&rule.bind_name, names).at("BindName")?,
            bind,
        })
    }

    /// Returns `None` if the rule's selector does not match.
    pub(crate) fn apply(&self, claims: &Claims) -> Result<Option<Binding>> {
        if self
            .selector
            .as_ref()
            .is_some_and(|selector| !selector.matches(claims))
        {
            return Ok(None);
        }
        let binding = (self.bind)(self.name.fill(claims)?);
        // Such an identity could replace the registration of another service's sidecar.
        if let Binding::Service(name) = &binding
            && split_service_identity(name)
                .1
                .parse()
                .is_ok_and(|name: ServiceName| name.strip_sidecar_suffix().is_some())
        {
            return Err(refusal("would get the name of another service's sidecar"));
        }
        Ok(Some(binding))
    }
}

impl NameTemplate {
    pub(super) fn parse(text: &str, names: &ClaimNames) -> Result<Self> {
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&text.len()),
            Invalid,
            "must have 1 to {MAX_NAME_BYTES} bytes"
        );
        let mut pieces = text.split("${");
        let prefix = pieces.next().unwrap_or_default();
        let mut parts = Vec::<(String, String)>::new();
        for piece in pieces {
            let (claim, following) = piece
                .split_once('}')
                .ok_or_else(|| error!(Invalid, "a ${{ is never closed"))?;
            ensure!(
                names.texts.iter().any(|name| name == claim),
                Invalid,
                "the auth method has no claim {}; it has {:?}",
                Quoted(claim),
                names.texts
            );
            ensure!(
                parts
                    .last()
                    .is_none_or(|(_, separator)| !separator.is_empty()),
                Invalid,
                "two claims need a separator between them, such as _"
            );
            parts.push((claim.into(), following.into()));
        }
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_./".contains(it);
        let literals = parts.iter().map(|(_, text)| text.as_str()).chain([prefix]);
        ensure!(
            literals.flat_map(str::chars).all(is_allowed),
            Invalid,
            "may hold only letters, digits, -, _, ., / and claims such as ${{value.name}}"
        );
        Ok(Self {
            prefix: prefix.into(),
            parts,
        })
    }

    pub(super) fn fill(&self, claims: &Claims) -> Result<String> {
        let mut name = self.prefix.clone();
        for (position, (claim, following)) in self.parts.iter().enumerate() {
            let value = claims.text(claim).unwrap_or_default();
            let is_allowed = |it: char| matches!(it, 'a'..='z' | '0'..='9' | '-' | '_');
            if value.is_empty() || !value.chars().all(is_allowed) {
                return Err(refusal(format_args!(
                    "needs the claim {claim}, with only lowercase letters, digits, - and _"
                )));
            }
            let is_last = position + 1 == self.parts.len();
            if let Some(separator) = following
                .chars()
                .next()
                .filter(|it| !is_last && value.contains(it.to_ascii_lowercase()))
            {
                return Err(refusal(format_args!(
                    "has a {separator} in the claim {claim}, which the binding rule uses as a separator"
                )));
            }
            name.extend([value, following]);
        }
        if name.len() > MAX_NAME_BYTES {
            return Err(refusal(format_args!(
                "would get a name of over {MAX_NAME_BYTES} bytes"
            )));
        }
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::{ClaimNames, Claims, NameTemplate};

    #[test]
    fn different_claims_never_fill_a_name_to_the_same_text_in_any_letter_case() {
        let names = ClaimNames {
            texts: vec!["value.a".into(), "value.b".into()],
            lists: Vec::new(),
        };
        let letters = ["", "x", "X", "-", "_"];
        let values = letters.iter().flat_map(|a| {
            letters
                .iter()
                .flat_map(move |b| letters.map(|c| [*a, *b, c].concat()))
        });
        let values: Vec<_> = values.collect();
        for template in [
            "${value.a}-${value.b}",
            "x${value.a}_x${value.b}-",
            "${value.a}X${value.b}x",
        ] {
            let template = NameTemplate::parse(template, &names).unwrap();
            let mut owners = HashMap::new();
            for (a, b) in values
                .iter()
                .flat_map(|a| values.iter().map(move |b| (a, b)))
            {
                let mut claims = Claims::default();
                claims.insert("value", "a", a.as_str());
                claims.insert("value", "b", b.as_str());
                if let Ok(name) = template.fill(&claims) {
                    assert_eq!(*owners.entry(name.to_lowercase()).or_insert((a, b)), (a, b));
                }
            }
            assert!(owners.len() > 100);
        }
    }
}
