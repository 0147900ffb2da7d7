//! `meshpact config` must read a file as Kubernetes does. These tests compare it with another YAML parser.

use meshpact::{Files, model::ConfigEntry};

const HEAD: &str =
    "apiVersion: consul.hashicorp.com/v1alpha1\nkind: ServiceIntentions\nmetadata:\n  name: api\n";

fn read(text: &str) -> meshpact::Result<Vec<ConfigEntry>> {
    let mut files = Files::default();
    files.read("policy.yaml", text.as_bytes())?;
    files.config_entries()
}

fn with_description(description: &str) -> String {
    format!(
        "{HEAD}spec:\n  destination: {{name: api}}\n  sources:\n  - name: web\n    description: {description}\n    action: deny\n"
    )
}

#[test]
fn each_style_of_yaml_means_what_another_parser_says() {
    let descriptions = [
        "plain text # and a comment",
        "a#b, c:d [e] {f}",
        "folded\n      over\n\n      lines",
        "'it''s # no comment'",
        "'folded\n      in quotes'",
        r#""tab\t, quote\", \u00e9 and \\""#,
        "|\n      kept\n        as it is\n\n      # too",
        "|-\n      stripped\n",
        ">\n      one\n      line\n\n      two",
        ">- # a comment\n      one\n        indented\n      line",
        "\n      on the next line",
        "-dash",
        "grüß 🙂",
    ];
    let layouts = [
        "spec: {destination: {name: api}, sources: [{name: web, action: deny},\n    {\"name\":\"db\", action: allow}, ]}",
        "spec:\n    # a comment\n    \"destination\" :\n        name: '*'\n\n    sources:\n        -\n            name: web\n            action: allow",
        "spec:\n  destination:\n    name: api\n    namespace:\n  sources:\n  -   name: web\n      permissions:\n      - action: deny\n        http:\n          methods: [GET, 'PUT']\n          header:\n          - {name: x, present: true}\n",
    ];
    let texts = descriptions
        .map(with_description)
        .into_iter()
        .chain(layouts.map(|spec| format!("{HEAD}{spec}")));
    for text in texts {
        let json: serde_json::Value = serde_saphyr::from_str(&text).unwrap();
        let expected = [ConfigEntry::from_resource(json.to_string()).unwrap()];
        assert_eq!(read(&text).unwrap(), expected, "{text}");
        assert_eq!(
            read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(),
            expected,
            "{text}"
        );
    }
}

#[test]
fn other_kinds_are_passed_over_even_if_they_are_templates() {
    let entry = with_description("kept");
    let text = format!(
        "# a comment\n---\napiVersion: v1\nkind: Service\nspec: &shared {{}}\n---\n{entry}...\n---\nkind: Pod\nimage: {{{{ .Values.image }}}}\n---\n"
    );
    assert_eq!(read(&text).unwrap(), read(&entry).unwrap());
    assert_eq!(read(&entry).unwrap().len(), 1);
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    let valid = with_description("text");
    for (text, expected) in [
        (valid.replace("action", "acton"), "policy.yaml:10"),
        (valid.replace("    action", "action"), "policy.yaml:10"),
        (valid.replace("    action", "\taction"), "policy.yaml:10"),
        (
            valid.replace("description: text", "action: allow"),
            "policy.yaml:10",
        ),
        (with_description("&anchor text"), "anchor"),
        (with_description("'open"), "never closed"),
        (valid.replace("v1alpha1", "v1"), "apiVersion"),
        (
            valid.replace("ServiceIntentions", "ServiceIntention"),
            "ServiceIntentions",
        ),
        (
            valid.replace("ServiceIntentions", "IngressGateway"),
            "IngressGateway",
        ),
        (with_description(&"[".repeat(100_000)), "deep"),
    ] {
        let error = read(&text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
