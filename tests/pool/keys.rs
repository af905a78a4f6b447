//! The key format. Users' stores outlive releases, so these strings must never change.

use ascend_sfa::Error;
use ascend_sfa::memory::DType;
use ascend_sfa::plan::{AttentionShape, CacheFormat, LayerConfig, Limits};
use ascend_sfa::pool::{Key, KeyFormat, KeySpace, MooncakeOptions, Part, Prompt};
use ascend_sfa::topology::Topology;

use crate::portable::layout;

pub const SHAPE: AttentionShape = AttentionShape {
    heads: 4,
    latent_dim: 32,
    rope_dim: 8,
    index_heads: 2,
    index_dim: 16,
    topk: 12,
    scale: 0.2,
};

fn last_key(space: &KeySpace) -> String {
    space.keys(&Prompt::new(space.chunk_tokens(), [[0xab, 0x01]]).unwrap()).unwrap().last().unwrap()
}

#[test]
fn every_layout_but_upstreams_has_its_own_family() {
    let topology = Topology::new(2, 2, 4).unwrap();
    let key = |change: &dyn Fn(&mut LayerConfig)| {
        let mut config = LayerConfig::new(topology, SHAPE, DType::Bf16, Limits::new(64, 4, 4096));
        change(&mut config);
        last_key(&KeySpace::for_layer("org/m", &config).unwrap())
    };
    let pinned = [
        (key(&|_| ()), "default"),
        (
            key(&|c| c.dtype = DType::F16),
            "sfa1-f16-kv.auto-index.auto-block128-interleave128-dcp4-shards1-pp1",
        ),
        (
            key(&|c| c.dtype = DType::F32),
            "sfa1-f32-kv.auto-index.auto-block128-interleave128-dcp4-shards1-pp1",
        ),
        (
            key(&|c| c.kv_cache = CacheFormat::Int8),
            "sfa1-bf16-kv.int8-index.auto-block128-interleave128-dcp4-shards1-pp1",
        ),
        (
            key(&|c| c.index_cache = CacheFormat::Int8),
            "sfa1-bf16-kv.auto-index.int8-block128-interleave128-dcp4-shards1-pp1",
        ),
        (
            key(&|c| c.topology = topology.with_blocks(64, 1).unwrap()),
            "sfa1-bf16-kv.auto-index.auto-block64-interleave1-dcp4-shards1-pp1",
        ),
        (
            key(&|c| c.topology = topology.with_indexer_shards(2).unwrap()),
            "sfa1-bf16-kv.auto-index.auto-block128-interleave128-dcp4-shards2-pp1",
        ),
    ];
    for (key, family) in pinned {
        assert_eq!(
            key,
            format!("m@dcp:3@head_or_tp_rank:0@pp_rank:0@group:0@cache_role:kv@cache_family:{family}@ab01")
        );
    }
}

#[test]
fn portable_keys_name_the_rows_and_no_layout() {
    let prompt = Prompt::new(130, [[0xab], [0xcd]]).unwrap();
    let keys = |space: KeySpace| Vec::from_iter(space.keys(&prompt).unwrap());
    for topology in [layout((1, 1, 1), 64, 64, 1), layout((2, 2, 4), 64, 1, 2), layout((4, 1, 2), 64, 16, 2)]
    {
        let mut config = LayerConfig::new(topology, SHAPE, DType::F16, Limits::new(64, 4, 4096));
        config.kv_cache = CacheFormat::Int8;
        let space = KeySpace::for_layer("org/m", &config).unwrap().portable().unwrap();
        let key = |stage: &str, role: &str, tail: &str| {
            format!(
                "m@dcp:0@head_or_tp_rank:0{stage}@group:0@cache_role:{role}\
                 @cache_family:sfa2-f16-kv.int8-index.auto-block64{tail}"
            )
        };
        let of_stage = |role, tail| key("@pp_rank:0", role, tail);
        let expected = [("kv", "-pp1@ab"), ("kv", "-pp1@cd"), ("indexer", "-pp1@ab"), ("indexer", "-pp1@cd")];
        assert_eq!(keys(space.clone()), expected.map(|(role, tail)| of_stage(role, tail)));
        let drafted = space.with_draft_layers();
        assert_eq!(keys(drafted.clone()), ["kv", "indexer"].map(|role| of_stage(role, "-pp1-draft@cd")));
        let layerwise = ["kv", "indexer"].map(|role| key("", role, "-draft@layer_id:0@cd"));
        assert_eq!(keys(drafted.layerwise(1).unwrap()), layerwise);
    }
}

#[test]
fn draft_layers_keep_upstreams_keys() {
    let space = KeySpace::new("m", Topology::new(2, 1, 2).unwrap()).unwrap();
    assert_eq!(last_key(&space.with_draft_layers()), crate::command::key(1, "ab01"));
}

#[test]
fn keys_parse_into_their_fields() {
    let text = "a@b@pcp:0@dcp:12@head_or_tp_rank:3@group:1@cache_role:kv@cache_family:c4@layer_id:60@ff00";
    let key: Key = text.parse().unwrap();
    assert_eq!((&*key.model, key.pcp, key.dcp, key.head), ("a@b", Some(0), 12, 3));
    assert_eq!((key.part, key.group, &*key.family, &*key.hash), (Part::Layer(60), 1, "c4", "ff00"));
    for (from, to, field) in [
        ("dcp:12", "dcp:012", "dcp"),
        ("dcp:12", "dcp:+12", "dcp"),
        ("dcp:12", "dcp:99999999999999999999999", "dcp"),
        ("ff00", "FF00", "hash"),
        ("@ff00", "", "hash"),
        ("@layer_id:60", "", "pp_rank"),
        ("a@b", "", "model"),
    ] {
        let error = text.replace(from, to).parse::<Key>().unwrap_err();
        assert!(
            matches!(&error, Error::Invalid { reason, .. } if reason.contains(&format!("`{field}`"))),
            "{error}"
        );
    }
}

#[test]
fn an_old_key_is_explained() {
    for tail in ["@group:0@cache_role:kv@cache_family:default@ab", "@ab"] {
        let error = format!("m@pcp0@dcp1@head_or_tp_rank:0@pp_rank:0{tail}").parse::<Key>().unwrap_err();
        assert!(matches!(error, Error::Unsupported { .. }) && error.to_string().contains("never reused"));
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let topology = Topology::new(8, 2, 16).unwrap();
    let space = || KeySpace::new("m", topology).unwrap();
    let single = KeySpace::new("m", Topology::new(1, 1, 1).unwrap()).unwrap();
    for (error, words) in [
        (KeySpace::new("/", topology).err(), "model"),
        (KeySpace::new("a\nb", topology).err(), "model"),
        (space().with_format(KeyFormat::WithPcp).err(), "use no_pcp"),
        (space().layerwise(0).err(), "layers"),
        (space().layerwise(100_000).err(), "layers"),
        (space().layerwise(usize::MAX).err(), "layers"),
        (space().with_kv_heads(3).err(), "kv_heads"),
        (space().with_family("a@b").err(), "cache_family"),
        (space().with_family("a").unwrap().portable().err(), "cache_family"),
        (space().portable().unwrap().with_family("a").err(), "cache_family"),
        (space().with_kv_heads(2).unwrap().portable().err(), "kv_heads"),
        (single.portable().unwrap().with_format(KeyFormat::WithPcp).err(), "format"),
        (MooncakeOptions::new("etcd://").err(), "etcd://HOST:PORT"),
        (MooncakeOptions::new("etcd://127.0.0.1:1;127.0.0.1").err(), "etcd://HOST:PORT"),
        (Prompt::from_hex(1, ["00", "0g"]).err(), "hashes[1]"),
        (Prompt::from_hex(1, [""]).err(), "hashes[0]"),
        (Prompt::from_hex(usize::MAX, ["00"]).err(), "prompt_tokens"),
        (MooncakeOptions::new("redis://127.0.0.1:1").err(), "mooncake://HOST:PORT"),
        (MooncakeOptions::new("mooncake://127.0.0.1").err(), "mooncake://HOST:PORT"),
    ] {
        let error = error.expect(words);
        assert!(error.is_bad_input() && error.to_string().contains(words), "{error}");
    }
}
