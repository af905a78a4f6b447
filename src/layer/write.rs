//! The exchange and the cache write.

use super::run::{Planes, Run};
use super::{Cache, NewTokens};
use crate::error::{Error, Result};
use crate::memory::View;
use crate::plan::schedule::{Exchange, Field, History, Region};
use crate::plan::{CacheFormat, Span};

/// One cache's part of the new tokens.
struct Rows<'v> {
    /// The caller's tensors.
    given: Planes<'v>,
    /// Whether the cache stores them quantised, so that even the shared tokens are written from the staged records.
    quantised: bool,
    fields: [Field; 2],
}

impl<'a> Run<'a> {
    fn exchange_of(&self, new: &NewTokens<'_>) -> Result<Exchange> {
        let exchange =
            self.schedule.exchange.ok_or_else(|| Error::Internal("the step has no exchange".into()))?;
        Ok(if new.index_key.is_some() {
            exchange
        } else {
            exchange.with_record(self.records.new_main_bytes())
        })
    }

    /// The main rows, and the indexer's if the layer has one.
    fn new_rows<'v>(&self, new: &NewTokens<'v>) -> (Rows<'v>, Option<Rows<'v>>) {
        let [latent, rope, key, scale] = self.records.new_kv.fields;
        let rows = |given, format, fields| Rows { given, quantised: format == CacheFormat::Int8, fields };
        let index = new.index_key.map(|keys| rows((keys, None), self.config.index_cache, [key, scale]));
        (rows((new.kv_latent, new.k_rope), self.config.kv_cache, [latent, rope]), index)
    }

    fn staged(&self, region: Region, fields: [Field; 2]) -> Result<Planes<'a>> {
        let [first, second] = self.fields(region, fields)?;
        Ok((first, (fields[1].width > 0).then_some(second)))
    }

    pub fn exchange(&mut self, new: &NewTokens<'_>) -> Result<()> {
        let (exchange, (main, index)) = (self.exchange_of(new)?, self.new_rows(new));
        // Trailing padding is neither staged nor written if nothing is exchanged.
        let tokens = self.schedule.tokens.min(exchange.staged.rows);
        let staged = exchange.staged.rows(0..tokens);
        if main.quantised && tokens > 0 {
            let latent = new.kv_latent.narrow(0, 0..tokens)?;
            let rope = new.k_rope.map_or_else(|| latent.narrow(1, 0..0), |rope| rope.narrow(0, 0..tokens))?;
            self.backend.pack_int8(self.field(staged, main.fields[0])?, latent, rope)?;
        }
        if let Some(index) = index.as_ref().filter(|index| index.quantised && tokens > 0) {
            let [keys, scales] = self.fields(staged, index.fields)?;
            self.backend.quantize_keys(keys, scales, index.given.0.narrow(0, 0..tokens)?)?;
        }
        let Some(transfer) = exchange.transfer else { return Ok(()) };
        let sent = exchange.shared..tokens;
        for rows in
            [Some(main), index].into_iter().flatten().filter(|rows| !rows.quantised && !sent.is_empty())
        {
            for (given, field) in [Some(rows.given.0), rows.given.1].into_iter().flatten().zip(rows.fields) {
                self.backend
                    .copy(self.field(staged.rows(sent.clone()), field)?, given.narrow(0, sent.clone())?)?;
            }
        }
        self.transfer(&transfer)
    }

    pub fn write(&mut self, new: &NewTokens<'_>, cache: &Cache<'_>) -> Result<()> {
        let (exchange, (main, index)) = (self.exchange_of(new)?, self.new_rows(new));
        let schedule = self.schedule;
        self.write_cache(
            &exchange,
            &main,
            (cache.main, exchange.main_slots),
            schedule.attention.history.as_ref(),
        )?;
        index.map_or(Ok(()), |index| {
            self.write_cache(
                &exchange,
                &index,
                (cache.index, exchange.index_slots),
                schedule.selection.history.as_ref(),
            )
        })
    }

    /// Writes one cache, and the fresh pages of its history.
    fn write_cache(
        &mut self,
        exchange: &Exchange,
        rows: &Rows<'_>,
        (cache, slots): (&[View<'_>], Span),
        history: Option<&History>,
    ) -> Result<()> {
        let shared = 0..exchange.shared;
        let local = match rows.quantised {
            true => self.staged(exchange.staged.rows(shared.clone()), rows.fields)?,
            false => (
                rows.given.0.narrow(0, shared.clone())?,
                rows.given.1.map(|rope| rope.narrow(0, shared.clone())).transpose()?,
            ),
        };
        let gathered =
            exchange.transfer.map(|transfer| self.staged(transfer.recv, rows.fields)).transpose()?;
        let fresh = history.and_then(|history| Some((history, history.fresh_slots?)));
        let fresh = fresh
            .map(|(history, slots)| self.history_pages(history).map(|pages| (pages, slots)))
            .transpose()?;

        for (pages, slots) in [Some(((cache[0], cache.get(1).copied()), slots)), fresh].into_iter().flatten()
        {
            let slots = self.list(slots)?;
            self.write_planes(pages, local, slots.narrow(0, shared.clone())?)?;
            if let Some(gathered) = gathered {
                self.write_planes(pages, gathered, slots.narrow(0, shared.end..slots.dim(0))?)?;
            }
        }
        Ok(())
    }

    fn write_planes(&mut self, pages: Planes<'_>, rows: Planes<'_>, slots: View<'_>) -> Result<()> {
        match pages.1.zip(rows.1) {
            _ if slots.dim(0) == 0 => Ok(()),
            Some(second) => self.backend.write_slots(&[(pages.0, rows.0), second], slots),
            None => self.backend.write_slots(&[(pages.0, rows.0)], slots),
        }
    }
}
