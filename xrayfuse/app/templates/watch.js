// Polls the server, and requests a re-render when a job, a result or a file has changed the view.
// A Gradio timer would cost a full render on every tick.
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
(async () => {
  let interval = 200;
  watch("value", () => (interval = 200));
  while (true) {
    await sleep(interval);
    interval = Math.min(1.5 * interval, 1500);
    const isOpen = props.value && !document.hidden;
    if (isOpen && (await server.is_stale(props.value).catch(() => false))) {
      trigger("submit");
      await sleep(1000); // Throttle, since a running job changes the view continuously.
    }
  }
})();
