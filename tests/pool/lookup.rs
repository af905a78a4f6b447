//! What a lookup asks, and what it makes of the answers.

use ascend_sfa::Error;
use ascend_sfa::pool::{KeySpace, Keys, MemoryStore, Presence, Reason, Store};
use ascend_sfa::topology::Topology;

use crate::{counting, hashed};

fn space(tp: usize, pcp: usize, dcp: usize) -> KeySpace {
    KeySpace::new("m", Topology::new(tp, pcp, dcp).unwrap()).unwrap()
}

fn holding(keys: impl Iterator<Item = String>) -> MemoryStore {
    let store = MemoryStore::new();
    keys.for_each(|key| store.insert(&key, b"x"));
    store
}

#[test]
fn a_block_with_an_evicted_shard_is_no_hit() {
    let (space, prompt) = (space(2, 1, 2), counting(256, 256));
    let store = holding(space.keys(&prompt).unwrap().filter(|key| key.contains("@dcp:0@")));
    let hit = space.lookup(&prompt, 0, &store).unwrap();
    assert_eq!((hit.tokens, hit.new_tokens), (0, 0));
    assert_eq!(hit.miss.unwrap().to_string(), "chunk 0, PP stage 0, DCP shard 1, head rank 0: absent");
}

#[test]
fn hits_come_in_steps_of_block_size_times_dcp() {
    for (dcp, block, shared, expected) in [(2, 16, 150, 128), (2, 128, 150, 0), (8, 128, 2047, 1024)] {
        let topology = Topology::new(dcp, 1, dcp).unwrap().with_blocks(block, block).unwrap();
        let space = KeySpace::new("m", topology).unwrap();
        let other: Vec<_> = (0..shared).chain(9000..9400).collect();
        let store = holding(space.keys(&counting(shared + 400, block * dcp)).unwrap());
        assert_eq!(space.lookup(&hashed(&other, block * dcp), 0, &store).unwrap().tokens, expected);
        let per_page = space.lookup(&hashed(&other, block), 0, &store).unwrap_err();
        assert!(per_page.to_string().contains("block_size x DCP"), "{per_page}");
    }
}

#[test]
fn any_missing_key_ends_the_hit_and_little_is_leased_past_it() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..100 {
        let (tp, pcp, dcp) = random.choice([(4, 1, 2), (2, 2, 4), (2, 2, 2), (4, 2, 1), (8, 1, 8)]).unwrap();
        let topology = Topology::new(tp, pcp, dcp).unwrap().with_replicas(random.usize(1..3), 1).unwrap();
        let mut space = KeySpace::new("m", topology.with_blocks(2, 2).unwrap()).unwrap();
        space = space.with_kv_heads(random.usize(1..3)).unwrap();
        if random.bool() {
            space = space.layerwise(random.usize(1..9)).unwrap();
        }
        let prompt = counting(random.usize(1..100) * 2 * dcp, 2 * dcp);
        let keys: Vec<_> = space.keys(&prompt).unwrap().collect();
        let absent = random.choice(&keys).unwrap();
        // The first keys of one shard, in order, give the chunk numbers.
        let (prefix, _) = absent.rsplit_once('@').unwrap();
        let of_shard = keys.iter().filter(|key| key.rsplit_once('@').unwrap().0 == prefix);
        let chunk = of_shard.take_while(|&key| key != absent).count();
        let mut asked = 0;
        let hit = space.lookup_with(&prompt, 0, |keys| {
            asked += keys.len();
            Ok(keys.iter().map(|key| Presence::from_code((key != absent).into())).collect())
        });
        let hit = hit.unwrap();
        assert_eq!((hit.tokens, &hit.miss.unwrap().key.to_string()), (chunk * 2 * dcp, absent));
        assert!(asked <= (17 * chunk + 1) * space.keys_per_chunk());
    }
}

#[test]
fn a_long_hit_takes_few_round_trips() {
    for (dcp, windows) in [(4, &[1, 16, 272, 735][..]), (16, &[1, 16, 256, 256, 256, 239])] {
        let mut chunks = Vec::new();
        let hit = space(dcp, 1, dcp).lookup_with(&counting(1024 * 128 * dcp, 128 * dcp), 0, |keys| {
            chunks.push(keys.len() / dcp);
            Ok(vec![Presence::Present; keys.len()])
        });
        assert_eq!(hit.unwrap().miss, None);
        assert_eq!(chunks, windows);
    }
}

#[test]
fn a_window_keeps_each_shards_keys_together() {
    let (space, prompt, mut windows) = (space(2, 1, 2), counting(3 * 256, 256), Vec::new());
    let hit = space.lookup_with(&prompt, 0, |keys| {
        windows.push(keys.clone());
        Ok(vec![Presence::Present; keys.len()])
    });
    assert_eq!(hit.unwrap().new_tokens, 767);
    let all: Vec<_> = space.keys(&prompt).unwrap().collect();
    let window = |indices: &[usize]| Keys::new(indices.iter().map(|&index| &all[index])).unwrap();
    assert_eq!(windows, [window(&[0, 3]), window(&[1, 2, 4, 5])]);
}

#[test]
fn a_failing_store_keeps_only_what_it_has_confirmed() {
    let (space, prompt) = (space(2, 2, 4), counting(3 * 512, 512));
    for (reply, words) in [
        (Err(Error::Store("down".into())), "down"),
        (Ok(vec![]), "0 answers for 8 keys"),
        (Ok(vec![Presence::Present; 9]), "9 answers for 8 keys"),
        (Ok(vec![Presence::from_code(2); 8]), "status 2"),
    ] {
        let mut replies = [Ok(vec![Presence::Present; 4]), reply].into_iter();
        let hit = space.lookup_with(&prompt, 0, |_| replies.next().unwrap()).unwrap();
        assert_eq!(hit.tokens, 512);
        assert!(matches!(hit.miss.unwrap().reason, Reason::Store(cause) if cause.contains(words)));
    }
}

#[test]
fn the_memory_store_keeps_the_contract() {
    keeps_the_contract(&MemoryStore::new());
}

/// What every store must do.
pub fn keeps_the_contract(store: &dyn Store) {
    let keys = |names: &[&str]| Keys::new(names).unwrap();
    assert_eq!(store.put(&keys(&["a", "b"]), &[b"one", b"three"]).unwrap(), [Ok(()), Ok(())]);
    assert_eq!(store.put(&keys(&["a"]), &[b"two"]).unwrap(), [Ok(())]);
    assert_eq!(store.exists(&keys(&["c", "b"])).unwrap(), [Presence::Absent, Presence::Present]);
    assert_eq!(store.exists(&keys(&[])).unwrap(), []);
    let [mut a, mut b, mut c] = [[b'.'; 4]; 3];
    let sizes = store.get(&keys(&["b", "a", "c"]), &mut [&mut b, &mut a, &mut c]).unwrap();
    assert!(matches!(sizes[..], [Err(_), Ok(3), Err(_)]), "{sizes:?}");
    assert_eq!([&a, &b, &c], [b"one.", b"....", b"...."]);
    assert!(store.put(&keys(&["a"]), &[]).unwrap_err().is_bad_input());
}
