"""A scorer from another package, which finds the notes that a query names among the records of `tone_step`."""

import framebank


class NoteScorer(framebank.Scorer):
    """A video scores the seconds for which the notes sound, and its span is the longest of them."""

    def search(self, store, query):
        for video, rows in framebank.open(store)["tones-notes@0.25fps"].items():
            if notes := [note for note in rows.records if note.text in query.split()]:
                longest = max(notes, key=lambda note: note.end - note.start)
                yield framebank.Hit.of(video, sum(note.end - note.start for note in notes), longest.start, longest.end)
