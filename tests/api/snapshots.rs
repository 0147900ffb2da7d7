//! Tests saving a snapshot of the whole cluster, and restoring it.

use std::{io::Read, sync::atomic::Ordering::SeqCst, time::Duration};

use meshpact::{
    Archive, Cluster, ErrorKind, PeeringState, Remote, Target,
    parts::{MemoryStore, Store},
};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

async fn save(api: &Api) -> Archive {
    admin_client(api).await.snapshots().save().await.unwrap()
}

async fn restore(api: &Api, archive: &Archive) -> meshpact::Result<()> {
    with_timeout(admin_client(api).await.snapshots().restore(archive)).await
}

async fn admin_client(api: &Api) -> Remote {
    if api.admin_token.is_empty() {
        api.remote().await
    } else {
        api.remote_with_token(&api.admin_token, "default").await
    }
}

/// Uploads `bytes` as a snapshot without validating them first, unlike `Remote`. Returns the
/// response's status and body.
async fn upload(api: &Api, token: &str, bytes: &[u8]) -> (u16, String) {
    use tokio::io::AsyncWriteExt;
    let mut socket = tokio::net::TcpStream::connect(api.address()).await.unwrap();
    let head = format!(
        "PUT /v1/snapshot HTTP/1.1\r\nhost: localhost\r\nx-consul-token: {token}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        bytes.len()
    );
    socket
        .write_all(&[head.as_bytes(), bytes].concat())
        .await
        .unwrap();
    raw_http(socket, "").await
}

/// Returns `archive` with `edit` applied to its state file. The checksums are recomputed to match,
/// unless `keep_checksums` is set.
fn edit_state(archive: &Archive, keep_checksums: bool, edit: impl Fn(&mut Vec<u8>)) -> Vec<u8> {
    let mut files = Vec::new();
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive.as_bytes()))
        .entries()
        .unwrap()
    {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        files.push((entry.path().unwrap().display().to_string(), content));
    }
    let (_, state) = &mut files[1];
    edit(state);
    let checksum_line = |(name, content): &(String, Vec<u8>)| {
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, content);
        let hex: String = hash
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("{hex}  {name}\n")
    };
    if !keep_checksums {
        let recomputed: String = files[..2].iter().map(checksum_line).collect();
        let (_, checksums) = &mut files[2];
        *checksums = recomputed.into();
    }
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
        Vec::new(),
        Default::default(),
    ));
    for (name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        tar.append_data(&mut header, name, content.as_slice())
            .unwrap();
    }
    tar.into_inner().unwrap().finish().unwrap()
}

/// Returns a tiny archive whose state file is a sparse file of one terabyte.
fn sparse_terabyte_archive() -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNUSparse);
    header.set_size(0);
    let gnu = header.as_gnu_mut().unwrap();
    gnu.set_real_size(1 << 40);
    gnu.sparse[0].set_offset(1 << 40);
    gnu.sparse[0].set_length(0);
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(
        Vec::new(),
        Default::default(),
    ));
    tar.append_data(&mut header, "state.bin", std::io::empty())
        .unwrap();
    tar.into_inner().unwrap().finish().unwrap()
}

#[tokio::test]
async fn watchers_proxies_and_a_peer_see_the_restored_state_and_later_changes() {
    let api = Api::start("east").await;
    let west = cluster("west").await;
    peer(&api.cluster, &west).await;
    export_and_allow(&api.cluster, "db", "west").await;
    export_and_allow(&west, "far", "east").await;
    api.cluster
        .catalog()
        .register(instance("db", 1))
        .await
        .unwrap();
    api.cluster.intentions().allow("web", "echo").await.unwrap();
    echo_service(&api.cluster, "echo").await;
    api.put("kv/a", json!("old")).await;
    let saved = api.get_json("kv/a").await;
    let archive = save(&api).await;

    let remote = api.remote().await;
    let web = workload(&remote, "web").await;
    let watched = remote.catalog().instances("db").await.unwrap();
    assert!(can_call(&web, "echo").await);
    api.put("kv/a", json!("new")).await;
    api.put("kv/b", json!("new")).await;
    api.cluster
        .catalog()
        .register(instance("db", 2))
        .await
        .unwrap();
    api.cluster.intentions().deny("web", "echo").await.unwrap();
    west.catalog().register(instance("far", 9)).await.unwrap();
    let wait_for_db_ports_everywhere = async |ports: &[u16]| {
        wait_for_value(Ok(watched.clone()), |instances| {
            instances
                .iter()
                .map(|instance| instance.service.port)
                .eq(ports.iter().copied())
        })
        .await;
        wait_for_ports(&west, Target::peer("east", "db"), ports).await;
        wait_for_ports(&api.cluster, Target::peer("west", "far"), &[9]).await;
    };
    wait_for_db_ports_everywhere(&[1, 2]).await;
    eventually(async || !can_call(&web, "echo").await).await;

    let key_index = api.get("kv/a").await.index();
    let service_index = api.get("health/service/db").await.index();
    let blocking_paths = [
        format!("kv/a?index={key_index}"),
        format!("health/service/db?index={service_index}"),
    ];
    let (key_reply, service_reply, restored) = tokio::join!(
        api.get(&blocking_paths[0]),
        api.get(&blocking_paths[1]),
        restore(&api, &archive)
    );
    restored.unwrap();
    assert!(
        key_reply.json() == saved
            && key_reply.index() > service_index
            && service_reply.index() > service_index
    );
    api.get("kv/b").await.assert_status_and_body(404, "");
    wait_for_db_ports_everywhere(&[1]).await;
    eventually(async || can_call(&web, "echo").await).await;

    api.cluster
        .catalog()
        .register(instance("db", 3))
        .await
        .unwrap();
    wait_for_db_ports_everywhere(&[1, 3]).await;
    assert!(api.get("health/service/db").await.index() > service_reply.index());
    // Patroni blocks on a key's `ModifyIndex`, and treats any other index in the response as a
    // change.
    let modify_index = &saved[0]["ModifyIndex"];
    assert_eq!(
        api.get(&format!("kv/a?index={modify_index}&wait=10ms"))
            .await
            .index(),
        *modify_index
    );
    assert_eq!(
        api.put(&format!("kv/a?cas={modify_index}"), json!("next"))
            .await,
        true
    );
}

#[tokio::test]
async fn a_snapshot_moves_a_cluster_to_another_store_with_its_keys_peerings_and_indexes() {
    let old = Api::start("east").await;
    let west = cluster("west").await;
    let link = peer_over_link(&old.cluster, &west).await;
    export_and_allow(&old.cluster, "db", "west").await;
    for instance in [
        instance("db", 1),
        instance("large", 1).with_tag(&"x".repeat(3 << 20)),
    ] {
        old.cluster.catalog().register(instance).await.unwrap();
    }
    for number in 0..300 {
        old.put(&format!("kv/{number}"), json!("x")).await;
    }
    let archive = save(&old).await;
    let keys = old.get_json("kv/?recurse").await;
    old.cluster.shutdown(Duration::ZERO).await;

    let store = MemoryStore::new();
    let new = Api::from_builder(Cluster::builder("east").store(SharedStore::new(&store))).await;
    new.put("kv/dropped", json!("x")).await;
    for _ in 0..2 {
        restore(&new, &archive).await.unwrap();
    }
    assert_eq!(new.get_json("kv/?recurse").await, keys);
    new.put("kv/next", json!("x")).await;
    assert!(
        new.get_json("kv/next").await[0]["CreateIndex"]
            .as_u64()
            .unwrap()
            > archive.index()
    );
    let size: usize = store
        .snapshot()
        .await
        .unwrap()
        .entries
        .iter()
        .map(|entry| entry.value.len())
        .sum();
    assert!((3 << 20..4 << 20).contains(&size), "{size}");

    link.forward_to(new.cluster.peering_addr().unwrap());
    wait_for_peering_state(&new.cluster, "west", PeeringState::Active).await;
    new.cluster
        .catalog()
        .register(instance("db", 2))
        .await
        .unwrap();
    wait_for_ports(&west, Target::peer("east", "db"), &[1, 2]).await;
    let joined = Api::from_builder(Cluster::builder("east").store(SharedStore::new(&store))).await;
    assert_eq!(
        joined.get_json("kv/?recurse").await,
        new.get_json("kv/?recurse").await
    );
}

#[tokio::test]
async fn a_damaged_or_incompatible_snapshot_changes_nothing() {
    let store = MemoryStore::new();
    let api = Api::from_builder(cluster_builder("east").store(store.clone())).await;
    api.cluster.intentions().allow("web", "db").await.unwrap();
    let archive = save(&api).await;
    let intact = archive.as_bytes();
    let revision = store.snapshot().await.unwrap().revision;
    let replace = |old: &'static [u8], new: &'static [u8]| {
        move |state: &mut Vec<u8>| {
            let offset = state
                .windows(old.len())
                .position(|window| window == old)
                .unwrap();
            state[offset..offset + old.len()].copy_from_slice(new);
        }
    };
    let flip_bit_at = |offset: usize| {
        intact
            .iter()
            .enumerate()
            .map(|(position, byte)| byte ^ u8::from(position == offset))
            .collect::<Vec<_>>()
    };
    let truncations = (1..intact.len())
        .step_by(97)
        .chain([intact.len() - 1])
        .map(|end| (intact[..end].to_vec(), 400, "snapshot"));
    // A flipped bit can turn a gzip back-reference into another that yields the same bytes. Such an
    // archive is still valid, so it is left out.
    let is_damaged = |bytes: &Vec<u8>| {
        std::io::copy(
            &mut flate2::read::GzDecoder::new(&**bytes),
            &mut std::io::sink(),
        )
        .is_err()
    };
    let damaged: Vec<_> = (20..intact.len())
        .step_by(97)
        .map(flip_bit_at)
        .filter(is_damaged)
        .collect();
    let bit_flips = damaged.iter().map(|bytes| (bytes.clone(), 400, "snapshot"));
    let others = [
        (Vec::new(), 400, "empty"),
        (b"{}".to_vec(), 400, "not a snapshot"),
        (sparse_terabyte_archive(), 400, "no plain file"),
        (
            edit_state(&archive, true, replace(b"web", b"wet")),
            400,
            "checksum",
        ),
        (
            edit_state(&archive, false, replace(b"meshpact\x01", b"meshpact\x02")),
            400,
            "format 2",
        ),
        (
            edit_state(&archive, false, replace(b"meshpact", b"\0\0\0\0\0\0\0\0")),
            400,
            "Consul's own",
        ),
        (
            edit_state(&archive, false, |state| _ = state.pop()),
            400,
            "malformed",
        ),
        (
            edit_state(&archive, false, replace(b"authority", b"~uthority")),
            400,
            "no server writes",
        ),
        (
            edit_state(&archive, false, replace(b"\"allow\"", b"\"alloy\"")),
            400,
            "cannot be read",
        ),
        (
            save(&Api::start("west").await).await.as_bytes().into(),
            409,
            "datacenter west",
        ),
        (
            save(&Api::start_with_acls(cluster_builder("east")).await)
                .await
                .as_bytes()
                .into(),
            409,
            "ACLs turned on",
        ),
    ];
    for (bytes, status, message) in truncations.chain(bit_flips).chain(others) {
        let reply = upload(&api, "", &bytes).await;
        let (actual_status, body) = &reply;
        assert!(
            *actual_status == status && body.contains(message),
            "wanted {message:?} for {} bytes: {reply:?}",
            bytes.len()
        );
    }
    assert_eq!(store.snapshot().await.unwrap().revision, revision);
    assert_error(
        Archive::from_bytes(damaged[2].clone()),
        ErrorKind::Invalid,
        "snapshot",
    );
}

#[tokio::test]
async fn an_interrupted_restore_changes_nothing_and_its_partial_data_is_cleaned_up() {
    let store = MemoryStore::new();
    let source = Api::start("east").await;
    for number in 0..8 {
        source
            .put(&format!("kv/{number}"), json!("x".repeat(400_000)))
            .await;
    }
    let archive = save(&source).await;
    let shared_store = SharedStore::new(&store);
    let api = Api::from_builder(Cluster::builder("east").store(shared_store.clone())).await;
    api.put("kv/kept", json!("1")).await;
    shared_store.large_writes_left.store(2, SeqCst);
    assert_error(
        restore(&api, &archive).await,
        ErrorKind::Unavailable,
        "the store is down",
    );
    api.cluster.shutdown(Duration::from_secs(5)).await;

    let store_size = async || {
        store
            .snapshot()
            .await
            .unwrap()
            .entries
            .iter()
            .map(|entry| entry.value.len())
            .sum::<usize>()
    };
    let restarted = Api::from_builder(Cluster::builder("east").store(store.clone())).await;
    assert!(
        restarted.get_json("kv/?keys").await == json!(["kept"]) && store_size().await > 1 << 20
    );
    Clock::pause()
        .run(
            Duration::from_secs(10),
            eventually(async || store_size().await < 100_000),
        )
        .await;
}

#[tokio::test]
async fn only_a_management_token_restores_and_a_snapshot_without_acls_keeps_existing_acls() {
    let without_acls = Api::start("east").await;
    let api = Api::start_with_acls(cluster_builder("east")).await;
    without_acls.put("kv/a", json!("1")).await;
    let archive = save(&without_acls).await;
    let insufficient_tokens = [
        api.create_token_with_rules(
            "default",
            &[r#"acl = "read"  operator = "write"  key_prefix "" { policy = "write" }"#],
        )
        .await,
        api.create_token(
            "retail",
            json!({"Policies": [{"Name": "global-management"}]}),
        )
        .await,
    ];
    for token in insufficient_tokens {
        let remote = api.remote_with_token(&token, "default").await;
        assert_error(
            remote.snapshots().restore(&archive).await,
            ErrorKind::Denied,
            "acl:write",
        );
    }
    restore(&api, &archive).await.unwrap();
    assert_eq!(api.get("kv/a?raw").await.text, "1");
    api.request_with_token("", "PUT", "acl/bootstrap", Value::Null)
        .await
        .assert_status_and_body(403, "no longer allowed");
}

#[tokio::test]
async fn a_snapshot_of_format_1_still_restores() {
    let api = Api::start("east").await;
    let archive = Archive::from_bytes(&include_bytes!("../data/format-1.snap")[..]).unwrap();
    restore(&api, &archive).await.unwrap();
    assert_eq!(api.get("kv/app/greeting?raw").await.text, "hello");
    assert_eq!(
        api.list_field("catalog/service/web", "/Node").await,
        json!(["n1"])
    );
    assert_eq!(
        api.list_field("agent/members", "/Name").await,
        json!(["east-server", "n1"])
    );
    assert_eq!(api.list_field("peerings", "/Name").await, json!(["west"]));

    // A server drops the snapshot's old root six days after that was retired, so move that time to now.
    let with_recent_rotation = edit_state(&archive, false, |state| {
        const RETIRED_AT: &[u8] = b"1798271507";
        let now = std::time::UNIX_EPOCH
            .elapsed()
            .unwrap()
            .as_secs()
            .to_string();
        let start = state
            .windows(RETIRED_AT.len())
            .position(|it| it == RETIRED_AT)
            .unwrap();
        state[start..][..RETIRED_AT.len()].copy_from_slice(now.as_bytes());
    });
    let api = Api::start("east").await;
    restore(&api, &Archive::from_bytes(with_recent_rotation).unwrap())
        .await
        .unwrap();
    assert_eq!(
        api.get_json("connect/ca/roots").await["Roots"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}

#[tokio::test]
async fn restored_checks_run_in_every_partition() {
    let old = Api::start("east").await;
    let new = Api::start("east").await;
    let (socket, address) = closed_port();
    let service = json!({"Name": "db", "Check": {"TCP": address, "Interval": "1s"}});
    old.put("agent/service/register?partition=retail", service)
        .await;
    restore(&new, &save(&old).await).await.unwrap();
    let _listener = socket.listen(8).unwrap();
    eventually(async || {
        new.list_field("health/checks/db?partition=retail", "/Status")
            .await
            == json!(["passing"])
    })
    .await;
}

#[tokio::test]
async fn a_restore_that_keeps_the_acls_fails_if_they_change_meanwhile() {
    let shared_store = SharedStore::new(&MemoryStore::new());
    let without_acls = Api::start("east").await;
    without_acls
        .put("kv/large", json!("x".repeat(400_000)))
        .await;
    let api = Api::start_with_acls(cluster_builder("east").store(shared_store.clone())).await;
    let archive = save(&without_acls).await;
    shared_store.blocks_large_writes.publish(true);
    let create_token_during_restore = async {
        eventually(async || shared_store.large_writes_left.load(SeqCst) < usize::MAX).await;
        let token = api.create_token("default", json!({})).await;
        shared_store.blocks_large_writes.publish(false);
        token
    };
    let (restored, token) = tokio::join!(restore(&api, &archive), create_token_during_restore);
    assert_error(
        restored,
        ErrorKind::Conflict,
        "what it was to keep has changed",
    );
    api.request_with_token(&token, "GET", "acl/token/self", Value::Null)
        .await
        .json();
}

#[tokio::test]
async fn progress_ends_at_the_total_size_for_save_and_restore() {
    let api = Api::start("east").await;
    let (sender, updates) = std::sync::mpsc::channel();
    let snapshots = api
        .remote()
        .await
        .snapshots()
        .on_progress(move |progress| _ = sender.send((progress.bytes, progress.total_bytes)));
    let archive = snapshots.save().await.unwrap();
    let size = archive.as_bytes().len() as u64;
    assert_eq!(updates.try_iter().last(), Some((size, Some(size))));
    snapshots.restore(&archive).await.unwrap();
    assert_eq!(updates.try_iter().last(), Some((size, Some(size))));
}
