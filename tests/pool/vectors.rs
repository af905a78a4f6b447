//! Upstream's keys, writers and hits.

use std::collections::HashMap;

use ascend_sfa::pool::{Key, KeySpace, Presence, Prompt, Reason};
use ascend_sfa::topology::Topology;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Case {
    pub id: String,
    format: String,
    layerwise: bool,
    config: Config,
    prompt_tokens: usize,
    hashes: Vec<String>,
    pub keys: Vec<String>,
    writes: Option<Vec<Vec<usize>>>,
    pub checks: Vec<Check>,
}

#[derive(Deserialize)]
struct Config {
    model: String,
    tp: usize,
    pcp: usize,
    dcp: usize,
    pp: usize,
    block_size: usize,
    mla: bool,
    kv_heads: usize,
    layers: usize,
    max_model_len: usize,
}

#[derive(Deserialize)]
pub struct Check {
    pub present: String,
    pub local_tokens: usize,
    pub hit_tokens: Option<usize>,
    pub new_tokens: Option<usize>,
}

/// Each case with its line.
pub fn cases() -> Vec<(Case, &'static str)> {
    let lines = include_str!("../data/pool.jsonl").lines();
    let cases: Vec<_> = lines.map(|line| (serde_json::from_str(line).unwrap(), line)).collect();
    assert_eq!(cases.len(), 40);
    cases
}

impl Case {
    fn space(&self) -> ascend_sfa::Result<KeySpace> {
        let config = &self.config;
        let topology = Topology::new(config.tp, config.pcp, config.dcp)?.with_replicas(config.pp, 1)?;
        let space =
            KeySpace::new(&config.model, topology.with_blocks(config.block_size, config.block_size)?)?
                .with_format(self.format.parse()?)?
                .with_max_model_len(config.max_model_len)?
                .with_kv_heads(if config.mla { 1 } else { config.kv_heads })?;
        if self.layerwise { space.layerwise(config.layers) } else { Ok(space) }
    }

    fn resolve(&self) -> (KeySpace, Prompt) {
        (self.space().unwrap(), Prompt::from_hex(self.prompt_tokens, &self.hashes).unwrap())
    }

    fn chunk_of(&self, key: &str) -> usize {
        self.hashes.iter().position(|hash| key.ends_with(hash)).unwrap()
    }
}

#[test]
fn keys_match_upstream_and_parse_back() {
    for (case, _) in cases() {
        let (space, prompt) = case.resolve();
        assert_eq!(space.keys(&prompt).unwrap().collect::<Vec<_>>(), case.keys, "{}", case.id);
        for key in &case.keys {
            assert_eq!(&key.parse::<Key>().unwrap().to_string(), key);
        }
    }
}

#[test]
fn hits_match_upstream_and_errors_are_misses() {
    let mut checked = 0;
    for (case, _) in cases() {
        let (space, prompt) = case.resolve();
        for check in &case.checks {
            let codes =
                check.present.chars().map(|state| state.to_digit(2).map_or(-900, |digit| digit as i32));
            let codes: HashMap<&str, i32> = case.keys.iter().map(String::as_str).zip(codes).collect();
            let hit = space.lookup_with(&prompt, check.local_tokens, |keys| {
                Ok(keys.iter().map(|key| Presence::from_code(codes[key])).collect())
            });
            let (hit, at) = (hit.unwrap(), format!("{} {}", case.id, check.present));
            let gaps = case.keys.iter().filter(|key| codes[key.as_str()] != 1);
            let first_gap = gaps.min_by_key(|key| case.chunk_of(key));
            if check.hit_tokens.is_some() {
                assert_eq!(
                    (Some(hit.tokens), Some(hit.new_tokens)),
                    (check.hit_tokens, check.new_tokens),
                    "{at}"
                );
            } else {
                // Upstream raises here.
                assert_eq!(hit.tokens, case.chunk_of(first_gap.unwrap()) * space.chunk_tokens(), "{at}");
                assert!(matches!(hit.miss.as_ref().unwrap().reason, Reason::Store(_)), "{at}");
            }
            if let Some(miss) = hit.miss {
                assert_eq!(Some(&miss.key.to_string()), first_gap, "{at}");
            }
            checked += 1;
        }
    }
    assert_eq!(checked, 414);
}

/// Where upstream has one writer it is ours. Where its copies race for a key, ours is one of them.
#[test]
fn each_key_has_one_of_upstreams_writers() {
    let mut checked = 0;
    for (case, _) in cases() {
        let (Some(writes), (space, _)) = (&case.writes, case.resolve()) else { continue };
        for (index, key) in case.keys.iter().enumerate() {
            let writer = space.writer(&key.parse().unwrap(), case.chunk_of(key)).unwrap();
            assert!(writes[writer].contains(&index), "{}: rank {writer} does not write {key}", case.id);
            checked += 1;
        }
    }
    assert!(checked > 150);
}
