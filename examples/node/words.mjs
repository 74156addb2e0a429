// Be the recogniser and the subscriber, over NATS. Run `npm ci` here first.
// node words.mjs 127.0.0.1:8080 nats://127.0.0.1:4222 "The words to translate."
import { fileURLToPath } from "node:url";
import { jetstream } from "@nats-io/jetstream";
import { connect } from "@nats-io/transport-node";
import protobuf from "protobufjs";

const [gateway, servers, speech] = process.argv.slice(2);
const protos = await protobuf.load(fileURLToPath(new URL("../../protos/livesub/v1/messages.proto", import.meta.url)));
const TimedWords = protos.lookupType("livesub.v1.TimedWords");
const Commit = protos.lookupType("livesub.v1.Commit");
const connection = await connect({ servers });
const streams = jetstream(connection);

const created = await fetch(`http://${gateway}/v1/sessions`, {
  method: "POST",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify({ to: ["de"], timed_words: true }),
});
if (!created.ok) throw new Error(await created.text());
const { id } = await created.json();

async function publish() {
  // A recogniser knows the times. Here each word takes 300 ms.
  const words = speech.split(" ").map((text, i) => ({ words: [{ text, startMs: 300 * i, endMs: 300 * (i + 1) }] }));
  for (const [i, message] of [...words, { last: true }].entries()) {
    // With a message id, sending it again after a timeout is harmless.
    await streams.publish(`livesub.${id}.words`, TimedWords.encode(message).finish(), { msgID: `${id}.${i}` });
  }
}

async function subscribe() {
  const consumer = await streams.consumers.get("LIVESUB_COMMIT", { filter_subjects: `livesub.${id}.commit.de` });
  for await (const message of await consumer.consume()) {
    const commit = Commit.decode(message.data);
    process.stdout.write(commit.text);
    if (commit.error) throw new Error(commit.error);
    if (commit.last) break;
  }
}

await Promise.all([publish(), subscribe()]);
console.log();
await connection.close();
