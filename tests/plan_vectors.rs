//! The topology and the planner against the executed outputs of vllm and vllm-ascend.

use ascend_sfa::plan::{Batch, Limits, Metadata, Planner, Request, Row, Table};
use ascend_sfa::topology::{Axis, Topology};
use serde_json::{Value, json};

fn cases(file: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(format!("{}/tests/data/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn size(object: &Value, key: &str) -> usize {
    object[key].as_u64().unwrap() as usize
}

fn topology(sizes: &Value) -> ascend_sfa::Result<Topology> {
    Topology::new(size(sizes, "tp"), size(sizes, "pcp"), size(sizes, "dcp"))
}

fn topology_cases(kind: &str) -> Vec<Value> {
    let cases: Vec<_> = cases("topology.jsonl").into_iter().filter(|case| case["kind"] == kind).collect();
    assert!(cases.len() > 50);
    cases
}

#[test]
fn groups_match_vllm() {
    for case in topology_cases("groups") {
        let input = &case["input"];
        let topology = topology(input).unwrap().with_replicas(size(input, "pp"), size(input, "dp")).unwrap();
        for axis in [Axis::Tp, Axis::Pcp, Axis::Dcp, Axis::Pp, Axis::Dp] {
            assert_eq!(json!(topology.groups(axis)), case["expected"][axis.name()], "{input} {axis:?}");
        }
    }
}

#[test]
fn accepts_exactly_what_vllm_accepts() {
    for case in topology_cases("validate") {
        let accepted = case["expected"]["rejected_by"] != "vllm";
        assert_eq!(topology(&case["input"]).is_ok(), accepted, "{case}");
    }
}

#[test]
fn a_refusal_names_the_rule_and_the_legal_values() {
    assert_eq!(
        Topology::new(4, 2, 4).unwrap_err().to_string(),
        "dcp: with PCP, DCP must be 1, PCP = 2 or TP x PCP = 8; got 4 (legal values: 1, 2, 8)"
    );
    assert_eq!(
        Topology::new(6, 1, 4).unwrap_err().to_string(),
        "dcp: without PCP, DCP must divide TP = 6; got 4 (legal values: 1, 2, 3, 6)"
    );
}

#[test]
fn indexer_groups_exist_for_every_shard_count() {
    let groups = |(tp, pcp, dcp), shards| {
        let topology = Topology::new(tp, pcp, dcp).unwrap().with_indexer_shards(shards).unwrap();
        json!([topology.groups(Axis::IndexerShard), topology.groups(Axis::IndexerQuerySplit)])
    };
    let (singles, all) = (json!([[0], [1], [2], [3], [4], [5], [6], [7]]), json!([[0, 1, 2, 3, 4, 5, 6, 7]]));
    assert_eq!(groups((8, 1, 8), 1), json!([singles, all]));
    assert_eq!(groups((8, 1, 8), 0), json!([all, singles]));
    assert_eq!(groups((8, 1, 8), 4), json!([[[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 4], [1, 5], [2, 6], [3, 7]]]));
    assert_eq!(groups((2, 3, 6), 3), json!([[[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]]));
    assert_eq!(groups((2, 4, 4), 2), json!([[[0, 2], [1, 3], [4, 6], [5, 7]], [[0, 1, 4, 5], [2, 3, 6, 7]]]));
}

/// Our metadata as the three objects of a vector: the step's, the PCP rank's and the rank's.
fn as_vector(meta: &Metadata<'_>, blocks: &[Vec<i32>], dcp: usize) -> [Value; 3] {
    let cut = |table: Table<'_>, pages: usize| {
        let rows = meta.row_request.iter().enumerate();
        json!(
            rows.map(|(row, &request)| &table.row(row)[..blocks[request as usize].len() * pages])
                .collect::<Vec<_>>()
        )
    };
    let step = json!({
        "decode_sharded": meta.decode_sharded,
        "runs_as_prefill": meta.runs_as_prefill.iter().map(|&flag| flag == 1).collect::<Vec<_>>(),
        "padded_num_tokens": meta.padded_num_tokens, "padded_gather_idx": meta.padded_gather_idx,
        "hidden_restore_idx": meta.hidden_restore_idx, "gathered_write_mask": meta.gathered_write_mask,
        "kv_gather_block_ids": meta.kv_gather_block_ids, "indexer_slot_mapping": meta.indexer_slot_mapping,
        "indexer_write_slots": meta.indexer_write_slots,
    });
    let pcp_rank = json!({
        "num_tokens": meta.num_tokens, "row_request": meta.row_request, "row_start_pos": meta.row_start_pos,
        "query_start_loc": meta.query_start_loc, "seq_lens": meta.seq_lens, "positions": meta.positions,
        "num_decodes": meta.num_decodes, "num_decode_tokens": meta.num_decode_tokens,
        "num_prefills": meta.num_prefills, "block_table": cut(meta.block_table, 1),
        "indexer_block_table": cut(meta.indexer_block_table, dcp),
        "kv_gather_block_table": meta.kv_gather_block_table.map(|table| cut(table, dcp)),
    });
    let rank = json!({
        "dcp_seq_lens": meta.dcp_seq_lens, "slot_mapping": meta.slot_mapping,
        "kv_write_slots": meta.kv_write_slots, "local_write_slots": meta.local_write_slots,
    });
    [step, pcp_rank, rank]
}

/// Upstream's own rows, as a runner would hand them over.
fn upstream_rows(expected: &Value) -> Vec<Vec<Row>> {
    let rows = |rank: &Value| {
        let list = |key: &str| serde_json::from_value::<Vec<usize>>(rank[key].clone()).unwrap();
        let (requests, starts, offsets) =
            (list("row_request"), list("row_start_pos"), list("query_start_loc"));
        let row =
            |i: usize| Row { request: requests[i], start_pos: starts[i], len: offsets[i + 1] - offsets[i] };
        (0..requests.len()).map(row).collect()
    };
    expected["pcp_ranks"].as_array().unwrap().iter().map(rows).collect()
}

#[test]
fn metadata_matches_vllm_ascend_from_our_split_and_from_its_rows() {
    let cases = cases("plan.jsonl");
    assert_eq!(cases.len(), 170);
    for case in &cases {
        let (input, expected, sizes) = (&case["input"], &case["expected"], &case["input"]["parallel"]);
        let topology = topology(sizes)
            .unwrap()
            .with_blocks(size(sizes, "block_size"), size(sizes, "interleave"))
            .unwrap();
        let listed = input["requests"].as_array().unwrap();
        let blocks: Vec<Vec<i32>> =
            listed.iter().map(|r| serde_json::from_value(r["block_ids"].clone()).unwrap()).collect();
        let requests: Vec<_> = (listed.iter().zip(&blocks))
            .map(|(r, ids)| {
                Request::new(size(r, "num_computed"), size(r, "num_scheduled"), size(r, "prompt_len"), ids)
            })
            .collect();
        let batch = Batch::new(&requests);
        let mut limits = Limits::for_batch(&topology, &batch);
        limits.speculative_tokens = size(input, "num_speculative_tokens");
        let rows = upstream_rows(expected);
        let rows: Vec<_> = rows.iter().map(Vec::as_slice).collect();

        for (rank, runners_rows) in (0..topology.stage_size()).flat_map(|rank| [(rank, false), (rank, true)])
        {
            let mut planner = Planner::new(topology, limits, rank).unwrap();
            if runners_rows { planner.use_rows(&batch, &rows) } else { planner.split(&batch) }.unwrap();
            let place = topology.coordinates(rank).unwrap();
            let theirs = [expected, &expected["pcp_ranks"][place.pcp], &expected["ranks"][rank]];
            assert_eq!(
                [place.tp, place.pcp, place.dcp],
                ["tp_rank", "pcp_rank", "dcp_rank"].map(|key| size(theirs[2], key))
            );
            for (ours, theirs) in
                as_vector(&planner.metadata().unwrap(), &blocks, topology.dcp()).iter().zip(theirs)
            {
                for (key, value) in ours.as_object().unwrap() {
                    if key.starts_with("kv_gather") && expected["kv_gather_refused"] == true {
                        assert!(!value.is_null(), "{} {key}", case["name"]);
                    } else {
                        assert_eq!(value, theirs.get(key).unwrap(), "{} rank {rank} {key}", case["name"]);
                    }
                }
            }
        }
    }
}
