"""A FastAPI search over embeddings that are sharded across the ranks, on a `Service`.

    pip install fastapi uvicorn
    nuvec launch -n 3 scripts/examples/search.py documents.db
    curl localhost:8000/documents --json '{"text": "Cats sleep all day"}'
    curl 'localhost:8000/search?text=a+sleeping+cat'

The documents are in SQLite on rank 0. The shards are only an index, which `load` fills again after
each forming, so a worker that restarts or leaves takes no data with it.
"""

import argparse
import asyncio
import contextlib
import signal
import sqlite3
import zlib
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, Query
from fastapi.responses import JSONResponse

import nuvec
from nuvec.serving import CancelOnDisconnect, OverloadedError, Service, UnavailableError

WIDTH = 256
PAGE = 10_000  # documents in one broadcast


def embed(text):
    """Counts of its runs of three letters. A real application has a model here."""
    data = f"  {text.casefold()} ".encode()
    slots = [zlib.crc32(data[n : n + 3]) % WIDTH for n in range(len(data) - 2)]
    counts = np.bincount(slots, minlength=WIDTH).astype(np.float32)
    return counts / np.linalg.norm(counts)


class Documents:
    """Only rank 0 opens the file. The methods block."""

    def __init__(self, path):
        self.path = path

    def add(self, text):
        values = text, embed(text).tobytes()
        return self._sql("INSERT INTO documents VALUES (NULL, ?, ?) RETURNING id", *values)[0][0]

    def texts(self, ids):
        return [self._sql("SELECT text FROM documents WHERE id = ?", id)[0][0] for id in ids]

    def after(self, id, limit=-1):
        """The ids and the embeddings of later documents."""
        query = "SELECT id, embedding FROM documents WHERE id > ? ORDER BY id LIMIT ?"
        rows = self._sql(query, id, limit)
        embeddings = np.frombuffer(b"".join(row[1] for row in rows), np.float32)
        return np.array([row[0] for row in rows], np.int64), embeddings.reshape(-1, WIDTH)

    def _sql(self, query, *values):
        with contextlib.closing(sqlite3.connect(self.path, timeout=60)) as db, db:
            columns = "id INTEGER PRIMARY KEY, text TEXT, embedding BLOB"
            db.execute(f"CREATE TABLE IF NOT EXISTS documents ({columns})")
            return db.execute(query, values).fetchall()


class Search(Service):
    """Every rank makes one, which holds that rank's shard."""

    def __init__(self, path):
        super().__init__(self.search_shard, load=self.load_shard)
        self.documents = Documents(path)
        self.indexed = 0  # on rank 0: every shard has its documents up to this id

    async def search(self, text, count):
        """On rank 0. New documents go along with it, so a write never needs the workers."""
        ids, embeddings = await asyncio.to_thread(self.documents.after, self.indexed)
        best = await self.call(embed(text), count, ids, embeddings)
        self.indexed = int(ids.max(initial=self.indexed))
        texts = await asyncio.to_thread(self.documents.texts, [id for _, id in best])
        hits = zip(best, texts, strict=True)
        return [{"id": id, "text": text, "score": score} for (score, id), text in hits]

    async def load_shard(self, group):
        self.pages, self.last = [], 0
        while True:
            page = None
            if group.rank == 0:
                page = await asyncio.to_thread(self.documents.after, self.last, PAGE)
            ids, embeddings = await group.broadcast_object(page)
            self.take(group, ids, embeddings)
            if len(ids) < PAGE:
                self.indexed = self.last
                return

    async def search_shard(self, group, query, count, ids, embeddings):
        self.take(group, ids, embeddings)
        own = await asyncio.to_thread(nearest, list(self.pages), query, count)
        everyones = await group.all_gather_object(own)
        return sorted((hit for hits in everyones for hit in hits), reverse=True)[:count]

    def take(self, group, ids, embeddings):
        """Keep this rank's share. Several searches may bring the same documents."""
        mine = (ids > self.last) & (ids % group.size == group.rank)
        self.last = int(ids.max(initial=self.last))
        if mine.any():
            self.pages.append((ids[mine], embeddings[mine]))


def nearest(pages, query, count):
    hits = []
    for ids, embeddings in pages:
        scores = embeddings @ query
        hits += [(float(scores[n]), int(ids[n])) for n in scores.argsort()[-count:]]
    return sorted(hits)[-count:]


def make_app(service):
    app = FastAPI(lifespan=service.lifespan)
    app.add_middleware(CancelOnDisconnect)

    @app.exception_handler(OverloadedError)
    @app.exception_handler(UnavailableError)
    async def refuse(request, error):
        status = 429 if isinstance(error, OverloadedError) else 503
        return JSONResponse({"detail": str(error)}, status)

    @app.post("/documents", status_code=201)
    def add(text: Annotated[str, Body(embed=True, max_length=100_000)]):
        return {"id": service.documents.add(text)}

    @app.get("/search")
    async def search(text: str, count: Annotated[int, Query(ge=1, le=1000)] = 10):
        return await service.search(text, count)

    @app.get("/health")
    async def health():
        now = service.health()
        return JSONResponse(now.as_dict(), 200 if now else 503)

    return app


async def main(path, port):
    group, service = await nuvec.init_backend(), Search(path)
    if group.members[group.rank] == 0:
        return await uvicorn.Server(uvicorn.Config(make_app(service), port=port)).serve()
    stop = service.leave if nuvec.Options.from_env().min_size else service.drain
    async with asyncio.TaskGroup() as tasks:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, lambda: tasks.create_task(stop()))
        await service.work()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Store documents, and search them, over HTTP.")
    parser.add_argument("path", help="the SQLite file, on rank 0")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main(args.path, args.port))
