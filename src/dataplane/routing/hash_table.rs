//! The consistent-hashing tables that map a key to an endpoint: a ring, and Maglev's lookup table.
//!
//! A table depends only on its [`TableSpec`], so every caller builds the same one. A change to how
//! a table is built or read would make callers of different releases disagree.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::stable_hash::{combine, hash_bytes};

/// The number of slots in a Maglev table. It must be prime, so that any step visits every slot.
const MAGLEV_SLOTS: usize = 65_537;
/// The number of Maglev slots to search for a member that has not been offered yet.
const MAX_MAGLEV_PROBES: usize = 256;
/// The number of members that the table ranks for one key. The others follow in list order.
const MAX_RANKED: usize = 8;

/// Everything that a table is built from.
#[derive(PartialEq)]
pub(super) struct TableSpec {
    pub(super) algorithm: Algorithm,
    /// The members, in an order that all callers agree on.
    pub(super) members: Vec<Member>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Algorithm {
    Ring { points_per_member: u32 },
    Maglev,
}

/// An endpoint, as a table sees it.
#[derive(PartialEq)]
pub(super) struct Member {
    /// The hash of the endpoint's address.
    id: u64,
    weight: u64,
}

/// Maps keys to members, which it identifies by their index in the [`TableSpec`].
pub(super) struct HashTable {
    pub(super) spec: TableSpec,
    layout: Layout,
}

enum Layout {
    Ring {
        /// The points, sorted by position.
        points: Vec<Point>,
        max_weight: u64,
    },
    /// The member that owns each slot.
    Maglev(Vec<u32>),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Point {
    position: u32,
    member: u32,
}

impl Member {
    /// Creates the member for the endpoint at `address`. A weight of 0 is treated as 1.
    pub(super) fn new(address: &str, weight: u16) -> Self {
        Self {
            id: hash_bytes(address.as_bytes()),
            weight: weight.max(1).into(),
        }
    }
}

impl HashTable {
    pub(super) fn new(spec: TableSpec) -> Self {
        let layout = match spec.algorithm {
            Algorithm::Ring { points_per_member } => Layout::Ring {
                points: ring_points(&spec.members, points_per_member),
                max_weight: max_weight(&spec.members, &[]),
            },
            Algorithm::Maglev => Layout::Maglev(maglev_slots(&spec.members)),
        };
        Self { spec, layout }
    }

    /// Returns the member that owns `key`, followed by the members that take the key over, in
    /// order, while the earlier ones are out of service. The list may end before the last member.
    pub(super) fn ranking(&self, key: u64) -> impl Iterator<Item = usize> + use<'_> {
        let mut ranked = [0; MAX_RANKED];
        (0..self.spec.members.len().min(MAX_RANKED)).map_while(move |rank| {
            let member = self.lookup(key, &ranked[..rank])?;
            ranked[rank] = member;
            Some(member as usize)
        })
    }

    /// Returns the best member for `key` that is not in `excluded`.
    fn lookup(&self, key: u64, excluded: &[u32]) -> Option<u32> {
        let members = &self.spec.members;
        match &self.layout {
            Layout::Ring { points, max_weight } if excluded.is_empty() => {
                nearest_on_ring(points, members, *max_weight, key, excluded)
            }
            Layout::Ring { points, .. } => {
                let max_weight = max_weight(members, excluded);
                nearest_on_ring(points, members, max_weight, key, excluded)
            }
            Layout::Maglev(slots) => {
                let (before, after) =
                    slots.split_at_checked((key % MAGLEV_SLOTS as u64) as usize)?;
                let mut owners = after.iter().chain(before).take(MAX_MAGLEV_PROBES);
                owners.find(|owner| !excluded.contains(owner)).copied()
            }
        }
    }
}

/// Returns the largest weight among the members that are not in `excluded`.
fn max_weight(members: &[Member], excluded: &[u32]) -> u64 {
    let included = (0u32..)
        .zip(members)
        .filter(|(index, _)| !excluded.contains(index));
    included.map(|(_, member)| member.weight).max().unwrap_or(1)
}

fn ring_points(members: &[Member], points_per_member: u32) -> Vec<Point> {
    let mut points = Vec::with_capacity(members.len() * points_per_member as usize);
    for (index, member) in (0u32..).zip(members) {
        points.extend((0..points_per_member).map(|number| Point {
            position: ring_position(combine(member.id, number.into())),
            member: index,
        }));
    }
    points.sort_unstable();
    points
}

fn ring_position(hash: u64) -> u32 {
    (hash >> 32) as u32
}

/// Returns the member whose point follows `key` most closely, where each distance is divided by the
/// member's weight. `max_weight` is the largest weight that is not excluded.
///
/// Dividing the distance gives each member a share in proportion to its weight, although all have
/// the same number of points. The ring's size therefore does not depend on the weights, and a change
/// to one member's weight moves keys only to or from that member.
fn nearest_on_ring(
    points: &[Point],
    members: &[Member],
    max_weight: u64,
    key: u64,
    excluded: &[u32],
) -> Option<u32> {
    let start = ring_position(key);
    let (before, after) = points.split_at(points.partition_point(|point| point.position < start));
    let mut best = None;
    // The best score so far is the fraction `best_distance / best_weight`, which starts as infinity.
    let mut best_distance = 1;
    let mut best_weight = 0;
    for point in after.iter().chain(before) {
        let distance = u64::from(point.position.wrapping_sub(start));
        let wins_with = |weight: u64| distance * best_weight < best_distance * weight;
        if !wins_with(max_weight) {
            break;
        }
        let weight = members[point.member as usize].weight;
        if wins_with(weight) && !excluded.contains(&point.member) {
            best = Some(point.member);
            best_distance = distance;
            best_weight = weight;
        }
    }
    best
}

/// Fills a Maglev table. Each member visits the slots in an order of its own, and the members take
/// turns to claim their next free slot. A member's turns are as frequent as its weight is large.
fn maglev_slots(members: &[Member]) -> Vec<u32> {
    const FREE: u32 = u32::MAX;
    struct Cursor {
        slot: usize,
        step: usize,
        claimed: u64,
    }
    if members.is_empty() {
        return Vec::new();
    }
    let size = MAGLEV_SLOTS as u64;
    let new_cursor = |member: &Member| Cursor {
        slot: (combine(member.id, 0) % size) as usize,
        step: (combine(member.id, 1) % (size - 1) + 1) as usize,
        claimed: 0,
    };
    let mut cursors: Vec<_> = members.iter().map(new_cursor).collect();
    // Each item is the time of a member's next turn, and the member's index. All members have a
    // turn at time 0, so that even the lightest gets a slot.
    let mut turns: BinaryHeap<_> = (0..members.len())
        .map(|index| Reverse((0, index)))
        .collect();
    let mut slots = vec![FREE; MAGLEV_SLOTS];
    for _ in 0..MAGLEV_SLOTS {
        let Some(mut turn) = turns.peek_mut() else {
            break;
        };
        let Reverse((_, index)) = *turn;
        let cursor = &mut cursors[index];
        while slots[cursor.slot] != FREE {
            cursor.slot = (cursor.slot + cursor.step) % MAGLEV_SLOTS;
        }
        slots[cursor.slot] = index as u32;
        cursor.claimed += 1;
        *turn = Reverse(((cursor.claimed << 32) / members[index].weight, index));
    }
    slots
}

#[cfg(test)]
mod tests {
    use super::*;

    const RING: Algorithm = Algorithm::Ring {
        points_per_member: 1024,
    };
    const KEY_COUNT: usize = 20_000;

    fn table(algorithm: Algorithm, weights: &[u16]) -> HashTable {
        let members = (1..)
            .zip(weights)
            .map(|(host, weight)| Member::new(&format!("10.0.0.{host}:8080"), *weight));
        HashTable::new(TableSpec {
            algorithm,
            members: members.collect(),
        })
    }

    fn keys() -> impl Iterator<Item = u64> {
        (0..KEY_COUNT).map(|number| hash_bytes(format!("user-{number}").as_bytes()))
    }

    fn owners(table: &HashTable) -> Vec<usize> {
        keys()
            .map(|key| table.ranking(key).next().unwrap())
            .collect()
    }

    /// If this test fails, callers of this release disagree with callers of earlier ones.
    #[test]
    fn hashes_and_owners_never_change() {
        assert_eq!(hash_bytes(b"user-0"), 0x5158_a027_6803_147c);
        let weights = [1, 2, 3, 1, 2];
        assert_eq!(
            owners(&table(RING, &weights))[..16],
            [1, 2, 3, 2, 2, 2, 1, 4, 0, 1, 4, 2, 2, 1, 1, 4]
        );
        assert_eq!(
            owners(&table(Algorithm::Maglev, &weights))[..16],
            [1, 2, 1, 2, 2, 1, 0, 4, 1, 1, 4, 3, 1, 1, 0, 2]
        );
    }

    #[test]
    fn adding_one_member_to_ten_moves_at_most_15_percent_of_keys() {
        for algorithm in [RING, Algorithm::Maglev] {
            for weight in [1, u16::MAX] {
                let before = owners(&table(algorithm, &[weight; 10]));
                let after = owners(&table(algorithm, &[weight; 11]));
                let moved = before.iter().zip(&after).filter(|(old, new)| old != new);
                let share = moved.count() as f64 / KEY_COUNT as f64;
                println!("{algorithm:?} with the weight {weight} moved {share} of the keys");
                assert!((0.07..=0.15).contains(&share), "{algorithm:?}: {share}");
            }
        }
    }

    #[test]
    fn shares_follow_the_weights() {
        for algorithm in [RING, Algorithm::Maglev] {
            let owners = owners(&table(algorithm, &[100, 300, 600]));
            for (member, expected) in [0.1, 0.3, 0.6].into_iter().enumerate() {
                let count = owners.iter().filter(|owner| **owner == member).count();
                let share = count as f64 / KEY_COUNT as f64;
                assert!((share - expected).abs() < 0.03, "{algorithm:?}: {share}");
            }
        }
    }

    #[test]
    fn the_second_choice_on_a_ring_owns_the_key_once_the_first_is_removed() {
        let full = table(RING, &[1, 2, 3, u16::MAX]);
        let reduced = table(RING, &[1, 2, 3]);
        for key in keys() {
            let survivor = full.ranking(key).find(|member| *member != 3);
            assert_eq!(survivor, reduced.ranking(key).next());
        }
    }

    #[test]
    fn a_ranking_names_no_member_twice() {
        for algorithm in [RING, Algorithm::Maglev] {
            assert_eq!(table(algorithm, &[]).ranking(0).next(), None);
            let table = table(algorithm, &[1; 5]);
            for key in keys().take(100).chain([0, u64::MAX]) {
                let mut ranking: Vec<_> = table.ranking(key).collect();
                ranking.sort_unstable();
                assert_eq!(ranking, [0, 1, 2, 3, 4]);
            }
        }
    }
}
