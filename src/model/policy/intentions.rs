//! The builder of `service-intentions` entries.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, typed_entry},
    fields::Fields,
    http::{HeaderMatch, request_criteria},
};
use crate::{
    model::{
        Action,
        target::{Source, Target},
    },
    runtime::error::{Quoted, Result, error},
};

/// A `service-intentions` entry, which says who may call one destination.
///
/// The order of the intentions does not matter: the most specific source that matches a caller
/// decides. An entry needs at least one intention.
///
/// ```
/// use meshpact::{Source, model::policy::{Permission, ServiceIntentions}};
///
/// let read_only = [
///     Permission::deny().path_prefix("/admin"),
///     Permission::allow().methods([http::Method::GET]),
/// ];
/// ServiceIntentions::new("api")
///     .allow("jobs")
///     .permissions(Source::peer("west", "web"), read_only)
///     .deny("*")
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceIntentions(Fields);

/// One source in a [`ServiceIntentions`] entry, with the action or the permissions that apply to
/// it.
#[derive(Clone, Debug)]
pub struct Intention(Fields);

/// A rule that allows or denies the HTTP requests that meet all of its criteria. A permission needs
/// at least one criterion.
#[derive(Clone, Debug)]
pub struct Permission(Fields);

typed_entry!(ServiceIntentions, ServiceIntentions);

impl ServiceIntentions {
    /// Starts the entry of `destination`, which may be `*`. Pass a [`Target`] to name a namespace
    /// or a partition.
    pub fn new(destination: impl Into<Target>) -> Self {
        Self(entry::for_service(Self::KIND, &destination.into()))
    }

    /// Allows calls from `source`.
    ///
    /// If the source has permissions, the entry fails to build with `Conflict`, because replacing
    /// them would allow every request. To replace them on purpose, use
    /// [`intention`](Self::intention).
    #[must_use]
    pub fn allow(self, source: impl Into<Source>) -> Self {
        let intention = self.existing_or_new(source.into());
        if !intention.get_permissions().is_empty() {
            let error = error!(
                Conflict,
                "{} has Permissions, and `allow` would replace them with access for every \
                 request; remove the intention first",
                Quoted(intention.get_name())
            );
            return Self(self.0.refuse(error.at("Sources")));
        }
        self.intention(intention.with_action(Action::Allow))
    }

    /// Denies calls from `source`, in place of any action or permissions that the source has.
    #[must_use]
    pub fn deny(self, source: impl Into<Source>) -> Self {
        let intention = self.existing_or_new(source.into());
        self.intention(intention.with_action(Action::Deny))
    }

    /// Decides each HTTP request from `source` by the first of `permissions` that matches, in place
    /// of any action or permissions that the source has. If none matches, the default policy
    /// applies.
    ///
    /// The destination's protocol must be HTTP, HTTP/2 or gRPC.
    #[must_use]
    pub fn permissions(
        self,
        source: impl Into<Source>,
        permissions: impl IntoIterator<Item = Permission>,
    ) -> Self {
        let intention = self.existing_or_new(source.into());
        self.intention(intention.with_permissions(permissions))
    }

    /// Adds `intention`, in place of any intention with the same source.
    #[must_use]
    pub fn intention(self, intention: Intention) -> Self {
        self.without(&intention).push(intention)
    }

    /// Removes the intention for exactly `source`, if there is one.
    ///
    /// If `source` is malformed, the entry fails to build with `Invalid`. If an
    /// [`update`](crate::ConfigHandle::update) removes the last intention, it deletes the entry.
    #[must_use]
    pub fn remove(self, source: impl Into<Source>) -> Self {
        let source = source.into();
        match self.check_removable(&source) {
            Ok(()) => self.without(&Intention::new(source)),
            Err(error) => Self(self.0.refuse(error)),
        }
    }

    /// Replaces all the intentions. For thousands of intentions, this method is much faster than
    /// adding each one.
    ///
    /// In a file, this field is `Sources`.
    #[must_use]
    pub fn intentions(self, intentions: impl IntoIterator<Item = Intention>) -> Self {
        let empty = Self(self.0.without("Sources"));
        intentions.into_iter().fold(empty, Self::push)
    }

    /// Returns the intentions. If this value was converted from a `ConfigEntry`, the highest
    /// precedence comes first.
    pub fn get_intentions(&self) -> Vec<Intention> {
        let sources = self.0.list("Sources").map(Intention);
        sources.map(|source| self.with_namespace(source)).collect()
    }

    /// Returns the intention for exactly `source`, if there is one.
    pub fn get_intention(&self, source: impl Into<Source>) -> Option<Intention> {
        let wanted = Intention::new(source.into());
        // A malformed part of `source`, such as an empty peer name, is left unset in `wanted`.
        // `wanted` could then match the intention of a different source, so return `None`.
        wanted.0.check_refused().ok()?;
        let mut intentions = self.get_intentions().into_iter();
        intentions.find(|intention| self.same_source(intention, &wanted))
    }

    /// Fails if `source` is malformed, in which case removing it would silently revoke nothing.
    fn check_removable(&self, source: &Source) -> Result<()> {
        if self.get_intention(source).is_some() {
            return Ok(());
        }
        source.check_mesh_name()?;
        let alone = self.clone().intentions([Intention::deny(source)]);
        alone.0.into_entry().map(drop)
    }

    /// Reuses the intention for `source`, if there is one, to keep its description and metadata.
    fn existing_or_new(&self, source: Source) -> Intention {
        self.get_intention(&source)
            .unwrap_or_else(|| Intention::new(source))
    }

    fn without(self, unwanted: &Intention) -> Self {
        let mut others = self.get_intentions();
        others.retain(|other| !self.same_source(other, unwanted));
        self.intentions(others)
    }

    /// Appends `intention`, and names its namespace only if the source would not inherit it.
    fn push(self, intention: Intention) -> Self {
        let namespace = intention.get_namespace().to_owned();
        let is_inherited = namespace.eq_ignore_ascii_case(self.inherited_namespace(&intention));
        let source = intention
            .0
            .with("Namespace", (!is_inherited).then_some(namespace));
        Self(self.0.push("Sources", source))
    }

    /// Fills in the namespace that `source` inherits from this entry, so that the `Intention` means
    /// the same outside of the entry.
    fn with_namespace(&self, source: Intention) -> Intention {
        if source.0.text("Namespace").is_some() {
            return source;
        }
        let namespace = self.inherited_namespace(&source);
        Intention(source.0.with("Namespace", namespace))
    }

    /// Returns the namespace that `source` has in this entry if its `Namespace` field is omitted.
    fn inherited_namespace(&self, source: &Intention) -> &str {
        let is_local = source.get_peer().is_none() && source.get_sameness_group().is_none();
        match self.get_namespace() {
            namespace if is_local && namespace != "*" => namespace,
            _ => "default",
        }
    }

    fn same_source(&self, first: &Intention, second: &Intention) -> bool {
        let origin = |source: &Intention| {
            [
                Some(source.get_namespace()),
                source.get_partition().or(self.get_partition()),
                source.get_peer(),
                source.get_sameness_group(),
            ]
            .map(|name| name.map(str::to_ascii_lowercase))
        };
        first.get_name() == second.get_name() && origin(first) == origin(second)
    }
}

impl Intention {
    /// Allows calls from `source`.
    pub fn allow(source: impl Into<Source>) -> Self {
        Self::new(source.into()).with_action(Action::Allow)
    }

    /// Denies calls from `source`.
    pub fn deny(source: impl Into<Source>) -> Self {
        Self::new(source.into()).with_action(Action::Deny)
    }

    /// Decides each HTTP request from `source` by the first of `permissions` that matches.
    pub fn permissions(
        source: impl Into<Source>,
        permissions: impl IntoIterator<Item = Permission>,
    ) -> Self {
        Self::new(source.into()).with_permissions(permissions)
    }

    accessors! {
        /// Applies the intention to the callers in every member of a sameness group. The source may
        /// then name neither a peer nor a partition.
        sameness_group, get_sameness_group: text = "SamenessGroup";
    }

    /// Sets a note of up to 512 bytes, which has no effect on the mesh.
    #[must_use]
    pub fn description(self, description: &str) -> Self {
        Self(self.0.with("Description", description))
    }

    /// Returns the description, which is empty if there is none.
    pub fn get_description(&self) -> &str {
        self.0.text("Description").unwrap_or_default()
    }

    /// Returns the callers' service name, which may be `*`.
    pub fn get_name(&self) -> &str {
        self.0.text("Name").unwrap_or_default()
    }

    /// Returns the callers' namespace, which may be `*`.
    pub fn get_namespace(&self) -> &str {
        self.0.text("Namespace").unwrap_or("default")
    }

    /// Returns the callers' partition, if the source names one.
    pub fn get_partition(&self) -> Option<&str> {
        self.0.text("Partition")
    }

    /// Returns the callers' peer, if the source names one.
    pub fn get_peer(&self) -> Option<&str> {
        self.0.text("Peer")
    }

    /// Returns the action, or `None` if the intention has permissions instead.
    pub fn get_action(&self) -> Option<Action> {
        self.0.get("Action")
    }

    /// Returns the permissions, in the order in which they are checked.
    pub fn get_permissions(&self) -> Vec<Permission> {
        self.0.list("Permissions").map(Permission).collect()
    }

    /// Returns the precedence, from 1 (lowest) to 9, if the intention comes from a built entry.
    pub fn get_precedence(&self) -> Option<u8> {
        self.0.get("Precedence")
    }

    fn new(Source(source): Source) -> Self {
        Self(Fields::new().with_service(&source))
    }

    fn with_action(self, action: Action) -> Self {
        Self(self.0.without("Permissions").with("Action", action))
    }

    fn with_permissions(self, permissions: impl IntoIterator<Item = Permission>) -> Self {
        let permissions = permissions.into_iter().map(|permission| permission.0);
        Self(
            self.0
                .without("Action")
                .with_list("Permissions", permissions),
        )
    }
}

impl Permission {
    /// Starts a rule that allows the requests that it matches.
    pub fn allow() -> Self {
        Self::new(Action::Allow)
    }

    /// Starts a rule that denies the requests that it matches.
    pub fn deny() -> Self {
        Self::new(Action::Deny)
    }

    /// Returns whether the rule allows or denies.
    pub fn get_action(&self) -> Action {
        self.0.get("Action").unwrap_or_default()
    }

    request_criteria!("HTTP");

    fn new(action: Action) -> Self {
        let fields = Fields::new().with("Action", action);
        Self(fields.with_block("HTTP", Some(Fields::new())))
    }
}
