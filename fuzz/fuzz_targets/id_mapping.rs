//! Fuzzes the parser for ID mappings. The input is a mapping and an ID, on a line each. An accepted mapping
//! must survive a round trip through text, and an ID that names a service must be that service's only ID.
#![no_main]

use meshpact::model::{IdMapping, SpiffeId};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mapping, text) = text.split_once('\n').unwrap_or((text, ""));
    let Ok(mapping) = mapping.parse::<IdMapping>() else {
        return;
    };
    assert_eq!(mapping.to_string().parse().as_ref(), Ok(&mapping));
    if mapping != IdMapping::default()
        && let Ok(id) = text.parse::<SpiffeId>()
        && let Some(service) = mapping.service_of(&id)
    {
        let only_id = mapping.id_of(id.trust_domain(), id.datacenter(), &service);
        assert_eq!(only_id.unwrap().to_string(), text);
    }
});
