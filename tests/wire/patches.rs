//! Tests of patches, with which two meshpact clusters send only the changed part of a resource.

use bytes::Bytes;
use meshpact::{Cluster, model::Instance};

use crate::raw::*;

const INSTANCES: u16 = 50;

async fn register_web(east: &Cluster, port: u16) {
    let instance = Instance::new("web", format!("127.0.0.1:{port}")).unwrap();
    east.catalog().register(instance).await.unwrap();
}

/// Exports a large service `web`, and subscribes to it. Also returns the first value that was sent.
async fn subscribed(role: Role, accepts_patches: bool) -> (Cluster, Call, Bytes) {
    let (east, mut far) = peered(role).await;
    for port in 1..=INSTANCES {
        register_web(&east, port).await;
    }
    export_to_far(&east, "web").await;
    for url in [SERVICE_URL, SERVICE_LIST_URL] {
        far.send(Payload::Request(pb::Request {
            accepts_patches,
            ..subscription(url)
        }));
    }
    let first = whole_value(next_web(&mut far).await);
    assert_eq!(instance_count(&first), INSTANCES);
    (east, far, first)
}

async fn next_web(far: &mut Call) -> pb::Response {
    loop {
        let response = far.next_response().await;
        if response.resource_id == "web" {
            return response;
        }
    }
}

#[track_caller]
fn whole_value(response: pb::Response) -> Bytes {
    assert_eq!(response.patch, None);
    response.resource.unwrap().value
}

fn instance_count(value: &[u8]) -> u16 {
    pb::ExportedService::decode(value).unwrap().instances.len() as u16
}

/// Applies the patch in `response` as `proto/peerstream.proto` describes it.
#[track_caller]
fn patched_value(old: &[u8], response: pb::Response) -> Bytes {
    assert_eq!(response.resource.unwrap().value, "");
    let patch = pb::Patch::decode(response.patch.unwrap()).unwrap();
    let mut new = Vec::new();
    for piece in patch.pieces {
        new.extend(&old[piece.copy_from as usize..][..piece.copy_length as usize]);
        new.extend(piece.insert);
    }
    assert_eq!(patch.crc32, crc32fast::hash(&new));
    new.into()
}

/// Returns a response that appends `added` to `old`, which is the previous value of `id`.
fn appending(id: &str, old: &[u8], added: &[u8]) -> pb::Response {
    let piece = pb::Piece {
        copy_from: 0,
        copy_length: old.len() as u32,
        insert: Bytes::copy_from_slice(added),
    };
    let patch = pb::Patch {
        pieces: vec![piece],
        crc32: crc32fast::hash(&[old, added].concat()),
    };
    pb::Response {
        patch: Some(patch.encode_to_vec().into()),
        ..upsert(SERVICE_URL, id, Vec::new())
    }
}

fn encode_web(id: &str) -> Vec<u8> {
    let mut instance = wire_instance("web", id);
    instance.node.as_mut().unwrap().address = "127.0.0.1".into();
    encode_service([instance])
}

#[tokio::test]
async fn a_peer_that_does_not_announce_patches_gets_only_whole_resources() {
    for role in ROLES {
        let (east, mut far, _) = subscribed(role, false).await;
        for count in INSTANCES + 1..INSTANCES + 4 {
            register_web(&east, count).await;
            let value = whole_value(next_web(&mut far).await);
            assert_eq!(instance_count(&value), count);
        }
        // The list of services grows beyond the size from which it could be patched.
        for count in 2..30 {
            export_to_far(&east, format!("{count:060}").as_str()).await;
            loop {
                let response = far.next_response().await;
                let is_list = response.resource_url == SERVICE_LIST_URL;
                let value = whole_value(response);
                if is_list
                    && pb::ExportedServiceList::decode(value)
                        .unwrap()
                        .services
                        .len()
                        == count
                {
                    break;
                }
            }
        }
    }
}

#[tokio::test]
async fn a_peer_that_announces_patches_gets_each_change_as_a_patch_of_the_last_value() {
    for role in ROLES {
        let (east, mut far, mut value) = subscribed(role, true).await;
        for count in INSTANCES + 1..INSTANCES + 4 {
            register_web(&east, count).await;
            let response = next_web(&mut far).await;
            assert!(response.encoded_len() * 5 < value.len());
            value = patched_value(&value, response);
            assert_eq!(instance_count(&value), count);
        }
    }
}

#[tokio::test]
async fn a_patch_that_the_peer_cannot_apply_is_followed_by_the_whole_resource() {
    for role in ROLES {
        let (east, mut far, first) = subscribed(role, true).await;
        register_web(&east, INSTANCES + 1).await;
        let response = next_web(&mut far).await;
        far.send(Payload::Request(pb::Request {
            response_nonce: response.nonce.clone(),
            error: Some(pb::Rejection {
                code: Code::FailedPrecondition.into(),
                message: "the patch is for another value".into(),
            }),
            ..subscription(SERVICE_URL)
        }));
        let second = whole_value(next_web(&mut far).await);
        assert_eq!(second, patched_value(&first, response));

        register_web(&east, INSTANCES + 2).await;
        let third = patched_value(&second, next_web(&mut far).await);
        assert_eq!(instance_count(&third), INSTANCES + 2);
    }
}

#[tokio::test]
async fn a_patch_that_does_not_fit_is_nacked_and_changes_nothing() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        let (old, added) = (encode_web("a"), encode_web("b"));
        far.expect_ack(SERVICE_URL, "web", old.clone()).await;
        let valid = appending("web", &old, &added);
        let corrupt = |change: fn(&mut pb::Patch)| {
            let mut response = valid.clone();
            let mut patch = pb::Patch::decode(response.patch.unwrap()).unwrap();
            change(&mut patch);
            response.patch = Some(patch.encode_to_vec().into());
            response
        };
        for response in [
            corrupt(|patch| patch.crc32 = crc32fast::hash(b"another value")),
            corrupt(|patch| patch.crc32 = 0),
            corrupt(|patch| patch.pieces.clear()),
            corrupt(|patch| patch.pieces[0].copy_length += 1),
            corrupt(|patch| patch.pieces[0].copy_from = u32::MAX),
            appending("never-sent", &old, &added),
        ] {
            let nack = far.send_response(response).await.unwrap();
            assert_eq!(Code::from(nack.code), Code::FailedPrecondition);
            assert_eq!(instance_ids(&east, imported_target("web")).await, ["a"]);
        }
        assert_eq!(far.send_response(valid).await, None);
        let ids = instance_ids(&east, imported_target("web")).await;
        assert_eq!(ids, ["a", "b"]);
    }
}
