//! The web page, and the graph that it shows.

pub(crate) mod graph;
pub(crate) mod graph_input;
pub(crate) mod layout;
mod summary;

use axum::{Router, response::Redirect, routing::get};
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

/// With trusted types required and no policy to make one, no script of ours can turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        [$($((concat!("/ui/", $name), $kind, include_str!(concat!("page/", $name))),)+)+]
    };
}

/// It holds no data, and so is for anyone.
pub(super) fn page() -> Router {
    let index = (
        "/ui/",
        "text/html; charset=utf-8",
        include_str!("page/index.html"),
    );
    let others = files! {
        "text/css; charset=utf-8": "page.css" "graph.css";
        "text/javascript; charset=utf-8":
            "main.js" "api.js" "clusters.js" "dom.js" "format.js" "geometry.js" "graph.js" "panel.js" "viewport.js";
        "image/svg+xml": "icon.svg";
    };
    let serve = |router: Router, (path, kind, text): (&str, &'static str, &'static str)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    };
    let redirect = get(async || Redirect::temporary("/ui/"));
    others
        .into_iter()
        .chain([index])
        .fold(Router::new(), serve)
        .route("/", redirect.clone())
        .route("/ui", redirect)
}

/// Whether `path` is one that a link from another site may lead to.
pub(super) fn is_page(path: &str) -> bool {
    ["/", "/ui", "/ui/"].contains(&path)
}
