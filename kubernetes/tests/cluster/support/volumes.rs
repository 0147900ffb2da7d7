//! Fills a directory for each volume of a pod.

use std::{fs, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    kubelet::{Pod, items, text},
    sh,
};

/// A pod of a StatefulSet finds its claim's data again, because the directory is named after the pod.
pub fn directory(pod: &Pod, volume: &str) -> PathBuf {
    pod.api
        .directory
        .join("volumes")
        .join(&pod.name)
        .join(volume)
}

pub async fn prepare(pod: &Pod) {
    let spec = &pod.object["spec"];
    for volume in items(&spec["volumes"]) {
        let directory = directory(pod, text(&volume["name"]));
        fs::create_dir_all(&directory).unwrap();
        let mut files = Vec::new();
        if let Some(secret) = volume.get("secret") {
            files.extend(keys_of(pod, "secrets", &secret["secretName"], &secret["items"]).await);
        }
        for source in items(&volume["projected"]["sources"]) {
            files.extend(project(pod, source).await);
        }
        for (name, content) in files {
            fs::write(directory.join(name), content).unwrap();
        }
        if let Some(group) = spec["securityContext"]["fsGroup"].as_u64() {
            sh(format!(
                "chgrp {group} {0}; chmod g+rwxs {0}",
                directory.display()
            ))
            .await;
        }
    }
}

/// Returns the name and the content of each file from one source of a projected volume.
async fn project(pod: &Pod, source: &Value) -> Vec<(String, Vec<u8>)> {
    let (kind, source) = source.as_object().unwrap().iter().next().unwrap();
    match kind.as_str() {
        "secret" => keys_of(pod, "secrets", &source["name"], &source["items"]).await,
        "configMap" => keys_of(pod, "configmaps", &source["name"], &source["items"]).await,
        "downwardAPI" => {
            let file = |item: &Value| {
                (
                    text(&item["path"]).into(),
                    pod.field(&item["fieldRef"]).into(),
                )
            };
            items(&source["items"]).iter().map(file).collect()
        }
        _ => {
            let metadata = &pod.object["metadata"];
            let path = format!(
                "/api/v1/namespaces/{}/serviceaccounts/{}/token",
                text(&metadata["namespace"]),
                text(&pod.object["spec"]["serviceAccountName"])
            );
            let request = json!({"spec": {
                "audiences": Vec::from_iter(source.get("audience")),
                "boundObjectRef": {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]},
            }});
            let response = pod.api.request("POST", &path, &request).await.unwrap();
            vec![(
                text(&source["path"]).into(),
                text(&response["status"]["token"]).into(),
            )]
        }
    }
}

/// Waits for a Secret or a ConfigMap, and returns the keys that `wanted` lists, or else all.
async fn keys_of(pod: &Pod, plural: &str, name: &Value, wanted: &Value) -> Vec<(String, Vec<u8>)> {
    let namespace = text(&pod.object["metadata"]["namespace"]);
    let path = format!("/api/v1/namespaces/{namespace}/{plural}/{}", text(name));
    let mut object = pod.api.get(&path).await;
    while object["data"].is_null() {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        object = pod.api.get(&path).await;
    }
    let is_wanted =
        |key: &String| wanted.is_null() || items(wanted).iter().any(|item| item["key"] == *key);
    let data = object["data"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(key, _)| is_wanted(key));
    let decode = |value| match plural {
        "secrets" => STANDARD.decode(text(value)).unwrap(),
        _ => text(value).into(),
    };
    data.map(|(key, value)| (key.clone(), decode(value)))
        .collect()
}
