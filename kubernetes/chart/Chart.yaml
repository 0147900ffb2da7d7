apiVersion: v2
name: meshpact
description: A meshpact cluster, with its servers, gateway, controller and DNS
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default since this version.
kubeVersion: ">=1.29.0-0"
