# Times one of R's contenders, and prints JSON. Arguments: the problem's folder, the peer, and the peer's own.
arguments <- commandArgs(trailingOnly = TRUE)
read <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- read("y"); fold <- read("fold") + 1; thresholds <- read("thresholds")
x <- matrix(read("x"), nrow = length(y), byrow = TRUE)
here <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
own <- arguments[-(1:2)]
source(file.path(here, "peers", paste0(arguments[2], ".R")))

memory <- function(field) {
  if (!file.exists("/proc/self/status")) return(NA)
  1024 * as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE)))
}
invisible(gc()); try(cat("5", file = "/proc/self/clear_refs"), silent = TRUE); before <- memory("VmRSS")
seconds <- system.time(answer <- work())[["elapsed"]]
peak <- memory("VmHWM") - before
if (seconds < 5) seconds <- median(replicate(3, system.time(work())[["elapsed"]]))
as_json <- function(values) paste0("[", paste(sprintf("%.17g", values), collapse = ","), "]")
fields <- paste0('"', names(answer), '":', vapply(answer, as_json, ""), collapse = ",")
cat(sprintf('{"seconds":%f,"memory":%s,"answer":{%s}}\n', seconds, if (is.na(peak)) "null" else peak, fields))
