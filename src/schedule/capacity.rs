//! An upper bound on the lists of any step, whose memory is set aside once and never moves.

use super::strategy::{Attending, FINGERPRINT_BYTES, Scoring, Setting, Tiles};

/// Each list may waste this many entries on alignment, and a tile or a wave has at most this many lists.
const SLACK_A_TILE: usize = 8 * 12;

pub(super) fn list_words(setting: &Setting) -> usize {
    let Setting { config, records, budget, .. } = setting;
    let topology = &config.topology;
    let limits = &config.limits;
    let tokens = limits.token_capacity();
    let rows = limits.row_capacity(topology) + 1;
    let columns = limits.block_columns(topology);
    let dcp = topology.dcp();
    let pcp = topology.pcp();
    let shards = topology.indexer_shards();

    // Histories leave an eager step the least room. A captured step has all of it, but fixes more rows.
    let least_rooms = budget.rooms(if dcp > 1 { budget.history_room() } else { 0 });
    let graph_rooms = if setting.index_scores { budget.rooms(0) } else { least_rooms };
    let graph_tokens = tokens.min((2 * (1 + limits.speculative_tokens) * limits.max_requests).max(64));
    let table = |rows: usize, cuts: usize, pages_per_block: usize, tiles: [Tiles; 2]| {
        let [eager, graph] = tiles.map(|tiles| tiles.count);
        let most_rows = (rows + eager * cuts).max(graph_tokens.min(graph * (rows + cuts)));
        most_rows * (columns * pages_per_block + 2) + eager * SLACK_A_TILE
    };

    let mut words = FINGERPRINT_BYTES + tokens * (12 * pcp + 8) + 2 * rows * SLACK_A_TILE;
    let pool = config.index_pool;
    if config.pooling().is_on() {
        words += tokens * (2 * pcp + 8) + 4 * limits.max_requests + SLACK_A_TILE;
    }
    for scoring in Scoring::ALL.into_iter().filter(|scoring| scoring.is_possible(topology)) {
        let tiles = [(tokens, least_rooms), (graph_tokens, graph_rooms)].map(|(tokens, rooms)| {
            Tiles::fit(tokens, rooms.free - rooms.attention, |held| scoring.bytes(topology, records, held))
        });
        // A request is in one pass only, so the replicated pass counts the rows of both.
        let own_rows = if scoring.replicated { rows } else { 0 };
        words += match scoring.in_place {
            true => table(own_rows * pcp, shards, dcp / shards, tiles),
            false => table(own_rows * pool, pool, setting.index.pages_of_whole_block(), tiles),
        };
    }
    for attending in Attending::ALL {
        let lists = setting.divisions(attending).iter().map(|division| {
            let tiles = [(tokens, least_rooms), (graph_tokens, graph_rooms)].map(|(tokens, rooms)| {
                Tiles::fit(tokens, rooms.attention, |held| division.bytes(config, records, held))
            });
            let pages_per_block = if attending == Attending::AtHome { dcp } else { 1 };
            table(rows * division.holders, division.holders, pages_per_block, tiles)
        });
        words += lists.max().unwrap_or(0);
    }
    if dcp > 1 {
        words += limits.block_id_capacity(topology) * (1 + dcp / shards);
    }
    if shards > 1 && !setting.index_scores {
        // Each token of a captured step may be a wave of its own.
        words += graph_tokens * (columns * (dcp + dcp / shards) + SLACK_A_TILE);
    }
    words
}
