//! `run` against transformers' results, and on files with faults.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use tempfile::tempdir;

use crate::program::{run, run_with_input};

const SMALL: &str = "tests/data/attention/dsv32_small.safetensors";
const POOLED: &str = "tests/data/attention/glm_pooled.safetensors";
const SCALE: &str = "0.15811388300841897";

/// A safetensors file to edit: each tensor's type, shape and bytes.
struct Tensors(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    fn read(path: impl AsRef<Path>) -> Self {
        let bytes = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
        let own = |(name, view): (_, TensorView<'_>)| {
            (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
        };
        Self(SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect())
    }

    /// The first tokens of a test file. Attention is causal, so their answers still hold.
    fn prefix(tokens: usize) -> Self {
        let mut file = Self::read(SMALL);
        for (_, shape, bytes) in file.0.values_mut() {
            bytes.truncate(bytes.len() / shape[0] * tokens);
            shape[0] = tokens;
        }
        file
    }

    fn edit(mut self, name: &str, change: impl FnOnce(&mut Dtype, &mut Vec<usize>, &mut Vec<u8>)) -> Self {
        let (dtype, shape, bytes) = self.0.get_mut(name).unwrap();
        change(dtype, shape, bytes);
        self
    }

    fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
        self
    }

    fn save(&self, folder: &Path, name: &str) -> String {
        self.save_with_metadata(folder, name, &[("scale", SCALE), ("topk", "48")])
    }

    fn save_with_metadata(&self, folder: &Path, name: &str, metadata: &[(&str, &str)]) -> String {
        let metadata = metadata.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        let views = self.0.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, Some(metadata), &folder.join(name)).unwrap();
        folder.join(name).display().to_string()
    }
}

#[test]
fn results_match_transformers() {
    for (file, tokens) in
        [("dsv32_real_dims", 291), ("dsv32_small", 613), ("glm_long", 1061), ("glm_pooled", 283)]
    {
        for (options, limit) in [("--dcp 4", 0.015), ("--dcp 4 --dtype f32", 0.0001), ("--dcp 2", 0.015)] {
            let steps = "--tp 2 --pcp 2 --block-size 16 --chunk 64 --decode 20 --json";
            let report =
                run(&format!("run tests/data/attention/{file}.safetensors {steps} {options}")).json();
            let check = &report["requests"][0]["check"];
            assert_eq!(check["same_topk"], tokens, "{file} {options}");
            assert!(check["max_error"].as_f64().unwrap() <= limit, "{file} {options}: {check}");
            assert!(report["backend"].as_str().unwrap().starts_with("cpu"));
        }
    }
}

#[test]
fn a_pooled_file_says_its_pool_size_or_is_told_it() {
    let folder = tempdir().unwrap();
    let (scale, topk) = (("scale", "0.04419417382415922"), ("topk", "32"));
    let unlabelled = Tensors::read(POOLED).save_with_metadata(folder.path(), "a", &[scale, topk]);
    run(&format!("run {unlabelled}")).assert_refused(&["metadata index_pool", "--index-pool"]);
    run(&format!("run {unlabelled} --index-pool 2")).assert_refused(&["topk", "35", "33", "index_pool - 1"]);
    run(&format!("run {unlabelled} --index-pool 5")).assert_refused(&["topk", "whole pools of 5"]);
    run(&format!("run {POOLED} --block-size 6")).assert_refused(&["block_size", "whole pools of 4"]);
    let gateless = Tensors::read(POOLED).without(&["index_gate"]);
    let gateless = gateless.save_with_metadata(folder.path(), "b", &[scale, topk, ("index_pool", "4")]);
    run(&format!("run {gateless}")).assert_refused(&["index_gate", "is missing"]);

    let results = folder.path().join("results");
    let options = format!("--pcp 3 --dcp 3 --chunk 67 --decode 23 --spec 2 --out-dir {}", results.display());
    assert!(run(&format!("run {unlabelled} --index-pool 4 {options}")).success().contains("283 of 283"));
    let written = std::fs::read(results.join("a")).unwrap();
    let header = SafeTensors::read_metadata(&written).unwrap().1;
    assert_eq!(header.metadata().as_ref().unwrap()["index_pool"], "4");
    assert_eq!(header.info("topk").unwrap().shape, [283, 35]);
}

#[test]
fn several_files_make_mixed_steps_and_outputs_hold_the_answers() {
    let (inputs, outputs) = (tempdir().unwrap(), tempdir().unwrap());
    let files = [(90, "a"), (1, "b"), (130, "c")]
        .map(|(tokens, name)| Tensors::prefix(tokens).save(inputs.path(), name));
    let options =
        "--pcp 3 --dcp 3 --block-size 4 --indexer-shards 0 --chunk 50 --decode 9 --spec 2 --dtype f32";
    let report =
        run(&format!("run {} {options} --json --out-dir {}", files.join(" "), outputs.path().display()))
            .json();
    assert_eq!(report["steps"], json!({"prefill": 2, "mixed": 3, "decode": 3}));
    assert_eq!(outputs.path().read_dir().unwrap().count(), 3);

    let (written, expected) = (Tensors::read(outputs.path().join("c")).0, Tensors::prefix(130).0);
    assert_eq!((written["out"].0, &written["out"].1), (Dtype::F32, &expected["out"].1));
    let [got, want] =
        [&written, &expected].map(|file| bytemuck::pod_collect_to_vec::<u8, f32>(&file["out"].2));
    assert!(got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-4));
    let [got, want] = [&written, &expected].map(|file| {
        let mut keys = bytemuck::pod_collect_to_vec::<u8, i32>(&file["topk"].2);
        keys.chunks_mut(48).for_each(<[i32]>::sort_unstable);
        keys
    });
    assert_eq!(got, want);
}

#[test]
fn counted_bytes_and_pairs_equal_the_prediction() {
    let folder = tempdir().unwrap();
    let (file, model) = (Tensors::prefix(100).save(folder.path(), "a"), folder.path().join("config.json"));
    let shapes = json!({"num_attention_heads": 8, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "index_n_heads": 16,
                        "index_head_dim": 32, "index_topk": 48});
    std::fs::write(&model, crate::model::deepseek_config(shapes).to_string()).unwrap();
    let batch = json!({
        "parallel": {"tp": 2, "pcp": 2, "dcp": 4, "block_size": 16}, "max_model_len": 100,
        "requests": [{"num_computed": 0, "num_scheduled": 100, "prompt_len": 100, "block_ids": [0, 1]}],
    });
    for policy in ["--query-split on --indexer-shards 2", "--routes gather --query-split off --kv-cache int8"]
    {
        let counted =
            run(&format!("run {file} --tp 2 --pcp 2 --dcp 4 --block-size 16 --json {policy}")).json();
        let plan = format!("plan - --cost --json --model {} {policy}", model.display());
        let predicted = run_with_input(&plan, batch.to_string()).json();
        for key in ["recv_bytes", "scored_pairs"] {
            assert!(counted[key][3].as_u64().unwrap() > 0);
            assert_eq!(counted[key], predicted[key], "{key} with {policy}");
        }
    }
}

#[test]
fn a_wrong_answer_fails_with_status_1() {
    let folder = tempdir().unwrap();
    let last_word = |word: [u8; 4]| {
        move |_: &mut Dtype, _: &mut Vec<usize>, bytes: &mut Vec<u8>| *bytes.last_chunk_mut().unwrap() = word
    };
    for (name, word) in
        [("out", 9f32.to_le_bytes()), ("out", f32::NAN.to_le_bytes()), ("topk", 999i32.to_le_bytes())]
    {
        let finished =
            run(&format!("run {}", Tensors::prefix(60).edit(name, last_word(word)).save(folder.path(), "a")));
        assert_eq!(finished.status, 1);
        assert!(finished.stderr.contains(&format!("token 59: `{name}`")), "{}", finished.stderr);
    }
}

#[test]
fn a_nan_in_one_request_reaches_no_other() {
    let folder = tempdir().unwrap();
    let poison = |file: Tensors, name| file.edit(name, |_, _, bytes| bytes.fill(0xff));
    let bad = ["kv_latent", "index_k", "q_nope"]
        .into_iter()
        .fold(Tensors::prefix(70), poison)
        .without(&["out", "topk"]);
    let (bad, good) = (bad.save(folder.path(), "bad"), Tensors::prefix(70).save(folder.path(), "good"));
    let report =
        run(&format!("run {bad} {good} --tp 2 --pcp 2 --dcp 4 --block-size 4 --chunk 20 --decode 9 --json"))
            .json();
    assert_eq!(report["requests"][1]["check"]["same_topk"], 70);
}

#[test]
fn rope_width_zero_equals_rope_values_of_zero() {
    let folder = tempdir().unwrap();
    let inputs = || Tensors::prefix(60).without(&["out", "topk"]);
    let zeros = inputs().edit("q_rope", |_, _, bytes| bytes.fill(0)).save(folder.path(), "zeros");
    run(&format!("run {zeros} --backend reference --out-dir {}/out", folder.path().display())).success();
    let narrow = |file: Tensors, name| {
        file.edit(name, |_, shape, bytes| (*shape.last_mut().unwrap(), *bytes) = (0, Vec::new()))
    };
    for mut file in
        [inputs().without(&["q_rope", "k_rope"]), ["q_rope", "k_rope"].into_iter().fold(inputs(), narrow)]
    {
        file.0.extend(Tensors::read(folder.path().join("out/zeros")).0);
        let report = run(&format!(
            "run {} --tp 2 --dcp 2 --block-size 8 --decode 5 --json",
            file.save(folder.path(), "a")
        ))
        .json();
        assert_eq!(report["requests"][0]["check"]["same_topk"], 60);
    }
}

#[test]
fn truncated_or_mismatched_tensors_are_named() {
    let (folder, good) = (tempdir().unwrap(), || Tensors::prefix(8));
    for (file, words) in [
        (good().without(&["index_k"]), ["index_k", "missing"]),
        (good().without(&["q_rope"]), ["q_rope", "missing"]),
        (good().edit("kv_latent", |_, shape, _| *shape = vec![16, 16]), ["kv_latent", "tokens is 16"]),
        (good().edit("index_q", |_, shape, _| *shape = vec![8, 512]), ["index_q", "axes"]),
        (good().edit("k_rope", |dtype, _, _| *dtype = Dtype::F16), ["k_rope", "--dtype"]),
        (good().edit("index_k", |dtype, _, _| *dtype = Dtype::I16), ["index_k", "I16"]),
        (good().edit("q_nope", |_, shape, _| *shape = vec![2, 4, 8, 32]), ["q_nope", "a file of its own"]),
        (Tensors::prefix(0), ["q_nope", "got 0"]),
    ] {
        run(&format!("run {}", file.save(folder.path(), "a"))).assert_refused(&words);
    }
    let path = good().save(folder.path(), "a");
    run(&format!("run {path} --tp 3")).assert_refused(&["heads", "TP = 3"]);
    run(&format!("run {path} --chunk 0")).assert_refused(&["--chunk"]);
    run(&format!("run {path} tests/data/attention/glm_long.safetensors"))
        .assert_refused(&["glm_long", "shape"]);
    let bytes = std::fs::read(&path).unwrap();
    for len in [0, 40, bytes.len() - 1] {
        std::fs::write(&path, &bytes[..len]).unwrap();
        run(&format!("run {path}")).assert_refused(&[&path, "truncated"]);
    }
    run("run Cargo.toml").assert_refused(&["safetensors"]);
}

#[test]
fn outputs_replace_neither_an_input_nor_each_other() {
    let folder = tempdir().unwrap();
    let (file, shown) = (Tensors::prefix(8).save(folder.path(), "a"), folder.path().display());
    let before = std::fs::read(&file).unwrap();
    run(&format!("run {file} --out-dir {shown}/new/..")).assert_refused(&["overwrite the input"]);
    run(&format!("run {file} {file} --out-dir {shown}/new")).assert_refused(&["both write"]);
    run(&format!("run {file} --out-dir {file}")).assert_refused(&["--out-dir"]);
    assert_eq!(std::fs::read(&file).unwrap(), before);
    assert_eq!(folder.path().join("new").read_dir().unwrap().count(), 0);
}

#[test]
fn files_as_torch_users_save_them_give_the_clean_files_result() {
    let folder = tempdir().unwrap();
    let check = |file: &Tensors| {
        let path = file.save(folder.path(), "a");
        run(&format!("run {path} --dtype f32 --json")).json()["requests"][0]["check"].take()
    };
    let kv_head = |file: Tensors| {
        let names = ["topk", "kv_latent", "k_rope", "index_k"];
        names.into_iter().fold(file, |file, name| file.edit(name, |_, shape, _| shape.insert(1, 1)))
    };
    let batched = |mut file: Tensors| {
        file.0.values_mut().for_each(|(_, shape, _)| shape.insert(0, 1));
        file
    };
    let wide = |file: Tensors| {
        let file = file.edit("out", |dtype, _, bytes| {
            let values = bytemuck::pod_collect_to_vec::<u8, f32>(bytes);
            *dtype = Dtype::F64;
            *bytes = values.into_iter().flat_map(|value| f64::from(value).to_le_bytes()).collect();
        });
        file.edit("topk", |dtype, _, bytes| {
            let keys = bytemuck::pod_collect_to_vec::<u8, i32>(bytes);
            *dtype = Dtype::I64;
            *bytes = keys.into_iter().flat_map(|key| i64::from(key).to_le_bytes()).collect();
        })
    };
    for tokens in [1, 70] {
        let clean = || Tensors::prefix(tokens);
        let expected = check(&clean());
        assert_eq!(expected["same_topk"], tokens);
        for file in [kv_head(clean()), batched(clean()), wide(clean()), wide(batched(kv_head(clean())))] {
            assert_eq!(check(&file), expected);
        }
    }
}

#[test]
fn options_take_the_place_of_metadata() {
    let folder = tempdir().unwrap();
    let bare = Tensors::prefix(70).save_with_metadata(folder.path(), "bare", &[("format", "pt")]);
    run(&format!("run {bare} --scale {SCALE}")).assert_refused(&["metadata topk", "pass --topk"]);
    run(&format!("run {bare} --topk 48")).assert_refused(&["metadata scale", "pass --scale"]);
    run(&format!("run {bare} --topk 32 --scale {SCALE}"))
        .assert_refused(&["topk", "48 here but 32 in --topk"]);
    run(&format!("run {bare} --topk 48 --scale -1")).assert_refused(&["scale", "positive"]);
    let report = run(&format!("run {bare} --topk 48 --scale {SCALE} --json")).json();
    assert_eq!(report["requests"][0]["check"]["same_topk"], 70);

    let wrong =
        Tensors::prefix(70).save_with_metadata(folder.path(), "wrong", &[("scale", "1"), ("topk", "48")]);
    assert_eq!(run(&format!("run {wrong}")).status, 1);
    let corrected = run(&format!("run {wrong} --topk 48 --scale {SCALE}"));
    assert_eq!((corrected.status, corrected.stderr.lines().count()), (0, 1), "{}", corrected.stderr);
    assert!(corrected.stderr.contains("replaces the metadata's `1`"), "{}", corrected.stderr);
}

#[test]
fn out_without_topk_passes_under_int8_and_every_wrong_token_is_still_found() {
    const TOKENS: usize = 300;
    let folder = tempdir().unwrap();
    let options = "--index-cache int8 --tp 2 --dcp 2 --block-size 16 --json";
    let check = |file: Tensors| {
        let finished = run(&format!("run {} {options}", file.save(folder.path(), "a")));
        serde_json::from_str::<serde_json::Value>(&finished.stdout).unwrap()["requests"][0]["check"].take()
    };
    let same_topk = check(Tensors::prefix(TOKENS))["same_topk"].take();
    assert!(same_topk.as_u64().unwrap() < TOKENS as u64, "int8 must select other keys somewhere");

    let out_alone = || Tensors::prefix(TOKENS).without(&["topk"]);
    let right = check(out_alone());
    assert_eq!((&right["passed"], &right["same_topk"]), (&json!(true), &same_topk), "{right}");

    // Each token has 8 heads of 32 values, and the first value of head 5 is made wrong.
    let wrong = check(out_alone().edit("out", |_, _, bytes| {
        let values = bytes.as_chunks_mut().0;
        values.chunks_mut(8 * 32).for_each(|token| token[5 * 32] = 9f32.to_le_bytes());
    }));
    assert_eq!(wrong["failed_tokens"], TOKENS);
    assert!(wrong["first_failure"].as_str().unwrap().starts_with("token 0: `out` of head 5 "), "{wrong}");
}

#[test]
fn a_run_stays_within_its_workspace_and_still_matches() {
    let most_workspace = |options: &str| {
        let report =
            run(&format!("run {SMALL} --tp 2 --pcp 2 --dcp 4 --block-size 16 --json {options}")).json();
        assert_eq!(report["requests"][0]["check"]["same_topk"], 613, "{options}");
        let ranks = report["workspace_bytes"].as_array().unwrap();
        assert_eq!(ranks.len(), 4);
        ranks.iter().map(|bytes| bytes.as_u64().unwrap()).max().unwrap()
    };
    let unhindered = most_workspace("--token-split on");
    let bound = unhindered * 3 / 4;
    assert!((1..=bound).contains(&most_workspace(&format!("--token-split on --workspace {bound}"))));
    run(&format!("run {SMALL} --tp 2 --dcp 2 --workspace 100")).assert_refused(&["workspace"]);
}
