//! The web page, and the service graph that it shows.
//!
//! This file serves the static files in `page/`. The page's scripts fetch the graph as JSON, which
//! is built in three steps:
//!
//! 1. `graph_input` merges the traffic reports, and selects the services and edges to show.
//! 2. `graph` turns that selection into the response, with the traffic totals from `summary`.
//! 3. `layout` computes positions, if the page asks for them.

pub(crate) mod graph;
pub(crate) mod graph_input;
pub(crate) mod layout;
mod summary;

use axum::{Router, response::Redirect, routing::get};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// The page's Content Security Policy. It requires Trusted Types but allows no policy that could
/// create them, so not even the page's own scripts can turn text into markup.
const CSP: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// A file of the page, which is embedded in the binary.
struct StaticFile {
    path: &'static str,
    content_type: &'static str,
    contents: &'static str,
}

/// Embeds files from `page/`, given lines of the form `"content type": "file" "file" ...;`.
macro_rules! static_files {
    ($($content_type:literal: $($name:literal)+;)+) => {
        [$($(StaticFile {
            path: concat!("/ui/", $name),
            content_type: $content_type,
            contents: include_str!(concat!("page/", $name)),
        },)+)+]
    };
}

/// Returns the routes for the page's static files. The files contain no data about the cluster, so
/// these routes need no authorization.
pub(super) fn page_routes() -> Router {
    let index = StaticFile {
        path: "/ui/",
        content_type: "text/html; charset=utf-8",
        contents: include_str!("page/index.html"),
    };
    let assets = static_files! {
        "text/css; charset=utf-8": "page.css" "graph.css";
        "text/javascript; charset=utf-8":
            "main.js" "address.js" "api.js" "clusters.js" "diagnosis.js" "dom.js" "format.js"
            "geometry.js" "gestures.js" "graph.js" "health.js" "notices.js" "panel.js"
            "viewport.js";
        "image/svg+xml": "icon.svg";
    };
    let mut router = Router::new();
    for file in assets.into_iter().chain([index]) {
        let headers = [
            (CONTENT_TYPE, file.content_type),
            (CONTENT_SECURITY_POLICY, CSP),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(file.path, get(async move || (headers, file.contents)));
    }
    let redirect = get(async || Redirect::temporary("/ui/"));
    router.route("/", redirect.clone()).route("/ui", redirect)
}

/// Returns whether `path` is the page itself or redirects to it. These are the only paths that a
/// link on another site may lead to.
pub(super) fn is_page_path(path: &str) -> bool {
    ["/", "/ui", "/ui/"].contains(&path)
}
