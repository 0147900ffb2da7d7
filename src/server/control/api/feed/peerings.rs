//! The topic `Peerings`. A peering's status changes often and its lists of services can be long, so
//! each name on those lists is an item of its own.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    feed::items::PeeringItem,
    model::{PeerName, peering::status::Peering},
    runtime::{error::Result, persistent_map::differing_ranges, watch::Watch},
    server::node::api::feed::{
        content::{Content, SharedItem},
        hub::Origin,
    },
};

pub(super) fn open(peerings: Watch<Vec<Peering>>) -> Origin<Content> {
    let mut content = Content::default();
    let mut previous = Arc::<Vec<Peering>>::default();
    Origin::new(peerings, move |peerings| {
        let mut next = content.clone();
        let (removed, added) = differing_ranges(&previous, peerings);
        let mut gone: HashMap<_, _> = previous[removed].iter().map(|it| (&it.name, it)).collect();
        for peering in &peerings[added] {
            update(
                &mut next,
                &peering.name,
                gone.remove(&peering.name),
                Some(peering),
            )?;
        }
        for (name, peering) in gone {
            update(&mut next, name, Some(peering), None)?;
        }
        previous = peerings.clone();
        content = next.clone();
        Ok(next)
    })
}

/// Changes the items of the peering `name` from those of `old` to those of `new`.
fn update(
    content: &mut Content,
    name: &PeerName,
    old: Option<&Peering>,
    new: Option<&Peering>,
) -> Result<()> {
    if old == new {
        return Ok(());
    }
    let status = new.map(|peering| Peering {
        imported_services: Arc::default(),
        exported_services: Arc::default(),
        ..peering.clone()
    });
    let key = PeeringItem::Status.key(name.as_str());
    let item = status.map(|status| SharedItem::open(key.clone(), &status));
    content.set(key, item.transpose()?.map(|(_, item)| item));

    let imported = [old, new].map(|it| it.map_or(&[][..], |it| &it.imported_services));
    let exported = [old, new].map(|it| it.map_or(&[][..], |it| &it.exported_services));
    update_names(content, imported, |listed| {
        PeeringItem::Imported(listed).key(name.as_str())
    })?;
    update_names(content, exported, |listed| {
        PeeringItem::Exported(listed).key(name.as_str())
    })
}

fn update_names(
    content: &mut Content,
    [old, new]: [&[String]; 2],
    key: impl Fn(&str) -> Arc<str>,
) -> Result<()> {
    if std::ptr::eq(old, new) {
        return Ok(());
    }
    let (removed, added) = differing_ranges(old, new);
    let mut gone = BTreeSet::from_iter(&old[removed]);
    for name in &new[added] {
        if !gone.remove(name) {
            let (key, item) = SharedItem::open(key(name), &())?;
            content.insert(key, item);
        }
    }
    if !gone.is_empty() {
        // A peer may list a name twice.
        for name in new {
            gone.remove(name);
        }
    }
    for name in gone {
        content.remove(&key(name));
    }
    Ok(())
}
